"""Generated requests get no 500, and no reply that our OpenAPI document does not describe."""

import subprocess
import sys
from pathlib import Path

from farm.models.storage.database import Database
from tests.service.running import Service, request_for

CHECKS = "not_a_server_error status_code_conformance content_type_conformance response_schema_conformance"


def test_the_api_is_as_documented(database_url, tmp_path):
    with Service(Database.from_url(database_url), tmp_path) as service:
        service.keep_building()
        service.http.put("/batches/0", json=request_for(1))
        options = "--max-examples=15", "--seed=0", "--phases=coverage,fuzzing", "--generation-database=none"
        command = [Path(sys.executable).with_name("schemathesis"), "run", f"{service.url}/v1/openapi.json"]
        done = subprocess.run(
            [*command, f"--url={service.url}", f"--checks={','.join(CHECKS.split())}", *options],
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        assert len(service.recorder.requests) > 200

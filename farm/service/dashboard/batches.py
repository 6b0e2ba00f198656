"""The pages of the farm as a whole, of one batch, and of one of its inputs."""

from http import HTTPStatus
from typing import Annotated

from fastapi import APIRouter, Path, Query, Request, Response
from sqlalchemy import Connection, select

from farm.models import cache
from farm.models.queue import accounts, workers
from farm.models.queue import batches as rows
from farm.models.queue.jobs import built_for
from farm.models.reports import browsing, statistics
from farm.models.storage.sql import now
from farm.protocol.messages import WORD_PATTERN
from farm.runtime.plan import read_plan
from farm.runtime.targets import variants_of
from farm.scheduler.batches import label, obstacles, state_of
from farm.service.access import Db
from farm.service.batches import BatchId
from farm.service.dashboard.rendering import render
from farm.service.dashboard.sessions import may_view
from farm.service.dashboard.timeline import lay_out
from farm.service.slots import in_overview_slot
from farm.service.wire import Refusal

_SCOPES = 100  # on a page
_MAX_POSITION = 2**31 - 1

router = APIRouter(dependencies=[may_view, in_overview_slot])

After = Annotated[int, Query(ge=-1, le=_MAX_POSITION)]


def _batch(db: Connection, batch: str) -> rows.Record:
    for row in rows.read_progress(db, batch, 1):
        return row
    raise Refusal(HTTPStatus.NOT_FOUND, f'there is no batch "{batch}"')


@router.get("/")
def overview(
    request: Request, database: Db, after: Annotated[str | None, Query(pattern=WORD_PATTERN)] = None
) -> Response:
    with database.reading() as db:
        return render(
            request,
            "overview",
            now=db.scalar(select(now(db))),
            batches=browsing.latest_batches(db, _batch(db, after) if after else None),
            state_of=state_of,
            troubles=sorted(set(workers.troubles(db))),
            usage=statistics.usage(db),
            pools=statistics.pools(db),
            workers=statistics.count_workers(db),
        )


@router.get("/batches/{batch}")
def batch_page(
    request: Request,
    database: Db,
    batch: BatchId,
    inputs: After = -1,
    failures: After = -1,
    jobs: Annotated[int, Query(ge=0, lt=2**63)] = 0,
) -> Response:
    with database.reading() as db:
        row, started = _batch(db, batch), browsing.started_jobs(db, batch, jobs)
        clock = db.execute(select(now(db))).scalar_one()
        return render(
            request,
            "batch",
            now=clock,
            batch=row,
            state=state_of(row),
            obstacles=obstacles(db, row),
            inputs=browsing.inputs(db, batch, inputs),
            failures=browsing.failures(db, batch, failures),
            jobs=started,
            timeline=started.rows and lay_out(started.rows, row.created_at, row.finished_at or clock),
        )


@router.get("/batches/{batch}/inputs/{position}")
def input_page(
    request: Request,
    database: Db,
    batch: BatchId,
    position: Annotated[int, Path(ge=0, le=_MAX_POSITION)],
    after: After = -1,
) -> Response:
    with database.reading() as db:
        row, entry = _batch(db, batch), browsing.entry(db, batch, position)
        if entry is None:
            raise Refusal(HTTPStatus.NOT_FOUND, f'the batch "{batch}" has no input {position}')
        stored = cache.read_plans(db, row.planner, [entry.graph]).get((entry.graph, entry.one_scope))
        launches = []
        if stored:
            plan = read_plan(stored)
            launches = [
                (x, routine is plan.init) for routine in (plan.main, plan.init) for x in routine.launches
            ]
        shown = launches[after + 1 :][:_SCOPES]
        scopes = cache.read_scopes(db, row.expander, (launch.kernel for launch, _ in shown))
        kernels = {scope: kernel for scope, (kernel, _) in scopes.items()}
        account = accounts.read(db, batch)
        return render(
            request,
            "input",
            built=account.built if account else built_for(db, batch),
            batch=row,
            entry=entry,
            title=label(entry),
            total=len(launches),
            distinct=len({launch.kernel for launch, _ in launches}),
            after=after,
            launches=shown,
            kernels=kernels,
            variants=[x.name for x in variants_of(entry.target) if rows.cpu_of(row).variants],
            artifacts=browsing.artifacts_of(db, kernels.values()),
        )

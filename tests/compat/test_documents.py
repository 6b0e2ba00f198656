"""Graph documents of release 0.1, with every op, keep their bytes and their keys."""

import pytest

import farm.ops  # noqa: F401 (registers the ops)
from farm.ir.canonical import canonicalise
from farm.ir.document import decode, digest, encode
from tests.compat.frozen import read_json

DOCUMENTS = read_json("documents.json")


@pytest.mark.parametrize("name", DOCUMENTS)
def test_a_document_keeps_its_bytes_and_its_keys(name):
    frozen = DOCUMENTS[name]
    graph, _ = decode(frozen["document"].encode())
    labelled = encode(graph, labels=True)
    assert labelled.decode() == frozen["document"]
    assert digest(labelled) == frozen["digest"]
    assert digest(encode(graph)) == frozen["unlabelled_digest"]
    if "canonical_key" in frozen:  # control ops are never part of a kernel
        assert digest(encode(canonicalise(graph)[0])) == frozen["canonical_key"]

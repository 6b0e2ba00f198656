"""Sends workers the messages that tell them of queued jobs.

Jobs wait in the database, and each queue holds only enough messages to keep its workers busy. So a new batch
waits behind little, and resending a job whose message may be lost can never flood the broker.

For example, an empty queue with two workers has room for four messages. Batch A has 1,000 jobs due and 100
under way, and batch B has 2 due and none under way. B gets the first two messages, of one job each so that
both workers share them, and A gets the other two, of `CHUNK` jobs each.
"""

from __future__ import annotations

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import islice

from farm.models.queue import jobs
from farm.models.queue.jobs import Backlog, Kind
from farm.models.storage.database import Database
from farm.workers.broker import Message, Publisher
from farm.workers.jobs import CHUNK

RESEND_SECONDS = 5.0
MESSAGES_PER_WORKER = 2

log = logging.getLogger(__name__)


def dispatch(database: Database, publisher: Publisher, staffing: Mapping[str, int], delivery: float) -> None:
    """Top up each queue that has workers. `delivery` is how long messages have lately waited in one."""
    by_queue, patience = defaultdict(list), RESEND_SECONDS + 2 * max(delivery, 0)
    with database.reading() as db:
        for backlog in jobs.backlogs(db, patience):
            by_queue[backlog.queue].append(backlog)
    for queue in by_queue.keys() & staffing.keys():
        if not any(backlog.due for backlog in by_queue[queue]):
            continue
        room = staffing[queue] * MESSAGES_PER_WORKER - publisher.length(queue)
        for message in choose(database, by_queue[queue], staffing[queue], room, patience):
            publisher.send(queue, message)
            log.debug("sent jobs to %s", queue, extra={"batch": message.batch, "jobs": message.ids})


def choose(
    database: Database, backlogs: Sequence[Backlog], workers: int, room: int, patience: float
) -> list[Message]:
    """At most `room` messages for one queue. A job has another after `patience` seconds.

    Each goes to the owner that has the fewest jobs under way, and among its batches to the one that has.
    """
    if room <= 0:
        return []
    turns, load = [], Counter[str]()
    for backlog in backlogs:
        load[backlog.owner] += backlog.under_way
        most = 1 if backlog.queue.startswith(Kind.TUNE) else CHUNK
        # Chunks shrink with the work that is left, so that the workers finish together.
        size = min(most, math.ceil((backlog.due + backlog.to_come) / (workers * MESSAGES_PER_WORKER))) or 1
        turns += [
            (backlog.under_way + n, backlog.due, backlog, size) for n in range(0, backlog.due, size)[:room]
        ]
    shared: list[tuple[int, int, Backlog, int]] = []
    for *_, backlog, size in sorted(turns):
        shared.append((load[backlog.owner], len(shared), backlog, size))
        load[backlog.owner] += size
    chosen = [(backlog, size) for *_, backlog, size in sorted(shared)[:room]]
    with database.writing(durable=False) as db:
        ids = {
            backlog: iter(jobs.mark_sent(db, backlog, count * size, patience))
            for (backlog, size), count in Counter(chosen).items()
        }
    messages = (Message(list(islice(ids[backlog], size)), backlog.batch) for backlog, size in chosen)
    return [message for message in messages if message.ids]

"""What teams' own SQL jobs do to LangGraph's tables."""

from tests.support.graphs import stock_tables


def trim(backend, null_parents=False):
    """Keep the newest checkpoint of each namespace, with its writes and blobs."""
    same = "c.thread_id = {0}.thread_id AND c.checkpoint_ns = {0}.checkpoint_ns"
    kept = "SELECT 1 FROM checkpoints c WHERE " + same + " AND "
    newer = kept.format("checkpoints") + "c.checkpoint_id > checkpoints.checkpoint_id"
    backend.sql(f"DELETE FROM checkpoints WHERE EXISTS ({newer})")
    writes = stock_tables(backend)[1]
    own = kept.format(writes) + f"c.checkpoint_id = {writes}.checkpoint_id"
    backend.sql(f"DELETE FROM {writes} WHERE NOT EXISTS ({own})")
    if backend.is_postgres:
        uses = kept.format("b") + "c.checkpoint -> 'channel_versions' ->> b.channel = b.version"
        backend.sql(f"DELETE FROM checkpoint_blobs b WHERE NOT EXISTS ({uses})")
    if null_parents:
        backend.sql("UPDATE checkpoints SET parent_checkpoint_id = NULL")


def remove(backend, thread):
    for table in stock_tables(backend):
        backend.sql(f"DELETE FROM {table} WHERE thread_id = '{thread}'")

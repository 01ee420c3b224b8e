"""Methods compared by accuracy and by latency, in the papers' class-incremental protocol."""

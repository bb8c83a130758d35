"""What plans and streams share: batches, hot rows, prefetching and the device tier."""

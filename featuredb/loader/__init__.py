"""Seeds, sample, rows, fetch and deliver, with no framework in it. The adapters only convert what goes in and out."""

"""Native calls, back ends, buffers and the file-system seam. Nothing outside this package touches cffi."""

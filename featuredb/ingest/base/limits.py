"""Limits on what a file may ask of the importer. Each is far above real data; docs/import.md lists them."""

LINE_CHARS = 16 << 20
COLUMNS = 250_000
ID_BYTES = 1024
CLASSES = 1 << 20  # and relations
ROW_BYTES = 256 << 20
HEADER_BYTES = 16 << 20  # safetensors headers, dataset descriptions, comments above the data
YAML_BYTES = 1 << 20
PICKLE_BYTES = 1 << 30
FILES = 100_000
NESTING = 3  # archives inside archives

# Deflate reaches 1,032 to 1 on constant data, and real .npz members come close. Only bombs go further.
EXPANSION = 1100
EXPANSION_FLOOR_BYTES = 64 << 20

# These refuse nothing. They cut the lists in messages short.
LISTED_NAMES = 8  # of files, columns or types
LISTED_ARRAYS = 30  # among which the user is to choose

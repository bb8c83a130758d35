/* A pass's operations. */
#ifndef FDB_PASSES_INTERNAL_H
#define FDB_PASSES_INTERNAL_H

#include "rows/internal.h"
#include "passes/api.h"

int fdb_load_slice(fdb_reader *reader, fdb_slice *slice, fdb_job *job);
int fdb_add_slice(fdb_reader *reader, fdb_slice *slice, fdb_job *job);

#endif

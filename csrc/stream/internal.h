/* A stream's operations. */
#ifndef FDB_STREAM_INTERNAL_H
#define FDB_STREAM_INTERNAL_H

#include "rows/internal.h"
#include "stream/api.h"

int fdb_deal_rows(const fdb_deal *deal);
int fdb_pack_range(fdb_reader *reader, const fdb_pack *pack, fdb_job *job);
int fdb_take_from_lane(fdb_reader *reader, const fdb_lane_take *wanted, fdb_job *job);
void fdb_squeeze_words(const fdb_squeeze *squeeze);
void fdb_restore_words(const fdb_squeeze *squeeze);

#endif

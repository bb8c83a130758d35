/* Words in fewer bytes, for a batch that waits. Each run of them is a byte that gives a width, and then so many low
 * bytes of each word. */
#include "stream/internal.h"

void fdb_squeeze_words(const fdb_squeeze *squeeze) {
    uint8_t *out = squeeze->bytes;
    for (uint64_t first = 0; first < squeeze->count; first += FDB_SQUEEZE_WORDS) {
        uint64_t count = min_u64(FDB_SQUEEZE_WORDS, squeeze->count - first), bits = 1;
        const int64_t *words = squeeze->words + first;
        for (uint64_t i = 0; i < count; i++) bits |= (uint64_t)words[i];
        uint64_t width = ((uint64_t)bit_length(bits) + 7) / 8;
        *out++ = (uint8_t)width;
        fdb_narrow(words, count, width, out);
        out += count * width;
    }
    *squeeze->nbytes = (uint64_t)(out - squeeze->bytes);
}

void fdb_restore_words(const fdb_squeeze *squeeze) {
    const uint8_t *from = squeeze->bytes;
    for (uint64_t first = 0; first < squeeze->count; first += FDB_SQUEEZE_WORDS) {
        uint64_t count = min_u64(FDB_SQUEEZE_WORDS, squeeze->count - first), width = *from++;
        fdb_widen(from, count, width, (uint8_t *)(squeeze->words + first));
        from += count * width;
    }
}

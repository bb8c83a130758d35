/* The vector code decodes any bytes to the same bits as the portable code, and touches nothing past either row. */
#include "check.h"

static void check_row(int kind) {
    static const uint64_t stored_bits[] = {[FDB_FLOAT16] = 16, [FDB_BFLOAT16] = 16, [FDB_INT8] = 8, [FDB_INT4] = 4, [FDB_BITS] = 1};
    static const uint64_t float_bytes[] = {[FDB_FLOAT16] = 2, [FDB_BFLOAT16] = 2, [FDB_FLOAT32] = 4, [FDB_FLOAT64] = 8};
    int decoded = kind <= FDB_BFLOAT16 ? FDB_FLOAT32 + (int)below(2) : (int)below(4);
    uint64_t columns = 1 + below(150), item_bytes = kind == FDB_BITS ? (uint64_t)1 << below(4) : float_bytes[decoded];
    uint64_t row_bytes = (columns * stored_bits[kind] + 7) / 8;
    uint8_t *row = malloc(row_bytes), *portable = malloc(columns * item_bytes), *vector = malloc(columns * item_bytes);
    void *parameters = malloc(2 * columns * 8);
    fill_at_random(row, row_bytes);
    for (uint64_t i = 0; i < 2 * columns; i++) { /* from below float16's least to beyond its greatest */
        double value = ((double)below(1 << 24) - (1 << 23)) / (double)((uint64_t)1 << (8 + below(50)));
        if (decoded == FDB_FLOAT64) ((double *)parameters)[i] = value;
        else ((float *)parameters)[i] = (float)value;
    }
    fdb_codec codec = {kind, columns, item_bytes, decoded, next_random(&random_state), parameters, NULL, NULL};
    fdb_decode_row(&codec, row, portable, 0, false);
    fdb_decode_row(&codec, row, vector, fdb_simd_level(), false);
    CHECK(!memcmp(portable, vector, columns * item_bytes));
    free(row), free(portable), free(vector), free(parameters);
}

int main(int argc, char **argv) {
    static const int kinds[] = {FDB_FLOAT16, FDB_BFLOAT16, FDB_INT8, FDB_INT4, FDB_BITS};
    for (; round_number < rounds_in(argc, argv); round_number++) check_row(kinds[round_number % 5]);
    printf("%d", fdb_simd_level());
}

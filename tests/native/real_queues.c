/* Each back end that can start reads and writes real files. It prints why each could not, or 0. */
#include "transfers.h"

int main(int argc, char **argv) {
    open_files();
    for (int io = FDB_IO_URING; io <= FDB_IO_MMAP; io++) {
        fdb_reader *reader;
        int status = fdb_reader_create(io, &reader);
        printf("%d ", -status);
        for (round_number = 0; round_number < rounds_in(argc, argv) && !status; round_number++) {
            check_job(reader, NULL);
            if (io != FDB_IO_MMAP && round_number % 4 == 0) check_write(reader, NULL);
        }
        if (!status) fdb_reader_destroy(reader);
    }
}

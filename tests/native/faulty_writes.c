/* Whatever a device does, a write lands whole, padded and hashed, or fails with what the device said. */
#include "transfers.h"

int main(int argc, char **argv) { return against_hostile_queue(check_write, rounds_in(argc, argv) / 4); }

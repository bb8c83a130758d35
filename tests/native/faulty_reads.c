/* Whatever a device does, a read gives the right bytes or names the fault, and leaves nothing in flight. */
#include "transfers.h"

int main(int argc, char **argv) { return against_hostile_queue(check_job, rounds_in(argc, argv)); }

//! No allocation for an I/O over RDMA. The lab runs one test at a time, so no other is counted.

use std::alloc::System;

use farblock_tests::{Transport, allocation};
use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};

#[global_allocator]
static COUNTING: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

#[test]
fn there_is_no_allocation_for_an_io() {
    allocation::none_for_an_io(Transport::Rdma);
}

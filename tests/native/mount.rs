//! The mount over TCP.

use farblock_tests::scenarios;

scenarios!(Tcp, mount:
    fio_verifies_on_uring,
    fio_verifies_on_uring_without_extensions,
    fio_verifies_on_mmap,
    fio_verifies_on_mmap_without_extensions,
    every_command_works_with_checksums,
    every_command_works_on_a_block_device,
    a_file_system_outlasts_both_ends,
    hosts_and_volumes_work_side_by_side,
    queues_of_any_size_run_saturated,
    no_wake_up_is_lost,
);

scenarios!(Tcp, file:
    unaligned_io_matches_a_model,
    writers_share_a_block,
    the_size_is_fixed,
    a_read_only_image_is_padded_and_shared,
    queue_depth_reaches_the_wire,
);

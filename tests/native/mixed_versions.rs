//! The first release against the present code, over TCP.

mod long {
    farblock_tests::scenarios!(Tcp, mixed_versions:
        extensions_are_negotiated_and_data_is_verified,
        data_is_verified_without_extensions,
        both_ends_authenticate,
        a_reconnect_fences_the_old_connection,
        a_mount_resumes_on_the_other_version,
        a_killed_mount_is_fenced_by_the_other_version,
        commands_reach_processes_of_the_other_version,
        a_mount_of_the_first_release_is_displaced,
        a_mount_of_the_first_release_works_through_a_standby,
    );
}

//! `farblock check-link` over RDMA.

mod long {
    use farblock_tests::Sandbox;
    use farblock_tests::Transport::Rdma;
    use farblock_tests::link_check::LinkCheck;
    use serde_json::json;

    fn run(sandbox: &Sandbox) -> LinkCheck {
        LinkCheck::run(sandbox, &Rdma.address().to_string(), "1")
    }

    #[test]
    fn every_path_and_extension_is_checked_and_measured_beside_perftest() {
        let check = run(&Sandbox::new());
        assert_eq!(check.checks("passed").len(), 15, "{}", check.output.stdout);
        check.assert_measured("rdma", "farblock_gbps");
        check.assert_measured("rdma", "peer_gbps");
        check.output.succeeded();
    }

    #[test]
    fn a_card_that_cannot_gather_does_without_write_slots() {
        let check = run(&Sandbox::new().off_the_cable().on_card("faulty_gather"));
        assert_eq!(check.checks("failed"), ["rdma, packed writes"]);
        assert_eq!(
            check.report["advice"],
            json!(["Mount with --disable-extensions write_slots."])
        );
    }

    #[test]
    fn an_extension_that_damages_data_is_found_and_can_be_done_without() {
        let sandbox = Sandbox::new().off_the_cable().on_card("faulty");
        let check = run(&sandbox);
        assert_eq!(check.checks("failed"), ["rdma, immediate"]);
        assert!(check.output.stdout.contains("in a read: wrong data"));
        assert_eq!(
            check.report["advice"],
            json!(["Mount with --disable-extensions immediate."])
        );
        check.assert_measured("rdma", "farblock_gbps");

        let target = sandbox.serve(Rdma, "disk.img --size 1M");
        let mount = sandbox.mount(&target.url(), "-o disable_extensions=immediate:atomics");
        let extensions = &mount.status()["extensions"];
        assert_eq!(
            (&extensions["immediate"], &extensions["bundles"]),
            (&json!(false), &json!(true))
        );
    }
}

//! End-to-end tests on real verbs and against Linux's NVMe drivers. `tools/test --lab` runs them.

mod bad_input;
mod fast_path;
mod faults;
mod linux_host;
mod mount;
mod nvmet;
mod keys;
mod many_hosts;
mod one_sided;
mod verbs;

//! End-to-end tests on real verbs and against Linux's NVMe drivers. `tools/test --lab` runs them.

mod allocation;
mod attach;
mod bad_input;
mod bundles;
mod cards;
mod channels;
mod check_link;
mod fast_path;
mod faults;
mod gateways;
mod latest;
mod limits;
mod linux_host;
mod lost_thread;
mod manual;
mod many_hosts;
mod mixed_versions;
mod mount;
mod multipath;
mod nvmet;
mod one_sided;
mod operations;
mod pool;
mod rkeys;
mod verbs;

//! End-to-end tests on real verbs and against Linux's NVMe drivers. `tools/test --lab` runs them.

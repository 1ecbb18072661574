//! End-to-end tests that run on this machine, over TCP. They need root, for loop devices and mounts.

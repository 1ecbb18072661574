//! Searches for extents on a helper thread, since no storage can be asked for them without blocking.

use std::io;
use std::sync::{Arc, Mutex};
use std::task::Waker;

use farblock_common::helper::{Helper, Job};
use farblock_common::mutex::lock;
use farblock_common::sparse::ExtentMap;

pub(crate) struct ExtentSearch {
    find: Box<dyn Fn() -> io::Result<ExtentMap> + Send + Sync>,
    waker: Waker,
    result: Mutex<Option<io::Result<ExtentMap>>>,
}

impl ExtentSearch {
    /// `waker` is woken once there is a result.
    pub(crate) fn start(
        helper: &Helper,
        find: impl Fn() -> io::Result<ExtentMap> + Send + Sync + 'static,
        waker: &Waker,
    ) -> Arc<Self> {
        let search = Arc::new(Self {
            find: Box::new(find),
            waker: waker.clone(),
            result: Mutex::default(),
        });
        helper.submit(search.clone());
        search
    }

    pub(crate) fn take(&self) -> Option<io::Result<ExtentMap>> {
        lock(&self.result).take()
    }
}

impl Job for ExtentSearch {
    fn run(&self) {
        let map = (self.find)();
        *lock(&self.result) = Some(map);
        self.waker.wake_by_ref();
    }
}

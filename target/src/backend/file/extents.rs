//! Searches a file for extents on a helper thread, since io_uring has no `lseek`.

use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::task::Waker;

use farblock_common::helper::{Helper, Job};
use farblock_common::mutex::lock;
use farblock_common::sparse::ExtentMap;

use super::backing::BackingFile;

pub(super) struct ExtentSearch {
    file: Arc<dyn BackingFile>,
    range: Range<u64>,
    limit: usize,
    waker: Waker,
    result: Mutex<Option<io::Result<ExtentMap>>>,
}

impl ExtentSearch {
    /// `waker` is woken once there is a result.
    pub(super) fn start(
        helper: &Helper,
        file: &Arc<dyn BackingFile>,
        range: Range<u64>,
        limit: usize,
        waker: &Waker,
    ) -> Arc<Self> {
        let search = Arc::new(Self {
            file: Arc::clone(file),
            range,
            limit,
            waker: waker.clone(),
            result: Mutex::default(),
        });
        helper.submit(search.clone());
        search
    }

    pub(super) fn take(&self) -> Option<io::Result<ExtentMap>> {
        lock(&self.result).take()
    }
}

impl Job for ExtentSearch {
    fn run(&self) {
        let map = self.file.extents(self.range.clone(), self.limit);
        *lock(&self.result) = Some(map);
        self.waker.wake_by_ref();
    }
}

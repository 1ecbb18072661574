//! The way from a host to a target, which a test can cut.

use crate::{Cable, Proxy, Sandbox, Target};

/// A proxy over TCP, and the lab's cable over RDMA.
pub struct Path {
    url: String,
    through: Through,
}

enum Through {
    Proxy(Proxy),
    Cable(Cable),
}

impl Path {
    /// A way to the target's first volume.
    pub fn to(sandbox: &Sandbox, target: &Target) -> Self {
        let url = target.url();
        let (url, through) = if url.starts_with("tcp") {
            let proxy = Proxy::start(&url);
            (proxy.url().to_owned(), Through::Proxy(proxy))
        } else {
            (url, Through::Cable(Cable::new(sandbox)))
        };
        Self { url, through }
    }

    /// What to mount.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// Lets nothing through, and tells nobody.
    pub fn cut(&self) {
        match &self.through {
            Through::Proxy(proxy) => proxy.hold(),
            Through::Cable(cable) => cable.cut(),
        }
    }

    /// Lets everything through again.
    pub fn mend(&self) {
        match &self.through {
            Through::Proxy(proxy) => proxy.release(),
            Through::Cable(cable) => cable.mend(),
        }
    }
}

impl Drop for Path {
    fn drop(&mut self) {
        if let Through::Proxy(proxy) = &self.through {
            proxy.release();
        }
    }
}

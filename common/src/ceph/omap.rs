//! The keys and values of a RADOS object, which Ceph calls its omap.

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::ptr::{null, null_mut};
use std::{io, slice};

use super::client::Client;
use super::library::Handle;
use super::{c_string, check, text_at};

/// `LIBRADOS_CMPXATTR_OP_EQ`.
const EQUAL: u8 = 1;
/// `LIBRADOS_CREATE_IDEMPOTENT`.
const UNLESS_IT_EXISTS: i32 = 0;
/// The most keys in one read, which is also an OSD's default limit.
const PAGE: u64 = 1024;

/// A part of a transaction.
#[derive(Clone, Copy, Debug)]
pub enum OmapWrite<'a> {
    /// Nothing is written unless this key has this value. A missing key has the empty value.
    Expect(&'a str, &'a [u8]),
    /// Gives a key a value.
    Set(&'a str, &'a [u8]),
    /// Removes a key, if it exists.
    Remove(&'a str),
}

impl Client {
    /// Creates an empty object, unless it exists.
    pub fn create_object(&self, object: &CStr) -> io::Result<()> {
        // SAFETY: the operation is valid during the closure, and the category may be null.
        self.write(object, |op| unsafe {
            (self.api().rados_write_op_create)(op, UNLESS_IT_EXISTS, null())
        })
    }

    /// Applies all the writes, durably, or none. Returns false if an expectation was not met.
    pub fn write_omap(&self, object: &CStr, writes: &[OmapWrite<'_>]) -> io::Result<bool> {
        let api = self.api();
        // SAFETY: the operation is valid during the closure. Each call copies the bytes that it is
        // given, with their lengths, and the arrays have the one element that it is told of.
        let add = |op, write: &OmapWrite<'_>| unsafe {
            match *write {
                OmapWrite::Expect(key, value) => (api.rados_write_op_omap_cmp2)(
                    op,
                    key.as_ptr(),
                    EQUAL,
                    value.as_ptr(),
                    key.len(),
                    value.len(),
                    null_mut(),
                ),
                OmapWrite::Set(key, value) => (api.rados_write_op_omap_set2)(
                    op,
                    &key.as_ptr(),
                    &value.as_ptr(),
                    &key.len(),
                    &value.len(),
                    1,
                ),
                OmapWrite::Remove(key) => {
                    (api.rados_write_op_omap_rm_keys2)(op, &key.as_ptr(), &key.len(), 1)
                }
            }
        };
        match self.write(object, |op| writes.iter().for_each(|write| add(op, write))) {
            Err(error) if error.raw_os_error() == Some(libc::ECANCELED) => Ok(false),
            written => written.map(|()| true),
        }
    }

    fn write(&self, object: &CStr, fill: impl FnOnce(Handle)) -> io::Result<()> {
        let api = self.api();
        // SAFETY: the operation is released last, and the context lives as long as the client.
        unsafe {
            let op = (api.rados_create_write_op)();
            fill(op);
            let result =
                (api.rados_write_op_operate)(op, self.pool(), object.as_ptr(), null_mut(), 0);
            (api.rados_release_write_op)(op);
            check(result)
        }
    }

    /// The keys that start with `prefix`, and their values. Up to 1,024 are of one moment.
    pub fn read_omap(&self, object: &CStr, prefix: &str) -> io::Result<BTreeMap<String, Vec<u8>>> {
        let (prefix, mut entries) = (c_string(prefix)?, BTreeMap::new());
        while self.read_page(object, &prefix, &mut entries)? {}
        Ok(entries)
    }

    /// Adds the keys that follow the last of `entries`. Returns true if there are more.
    fn read_page(
        &self,
        object: &CStr,
        prefix: &CStr,
        entries: &mut BTreeMap<String, Vec<u8>>,
    ) -> io::Result<bool> {
        let after = c_string(entries.last_key_value().map_or("", |(key, _)| key))?;
        let (api, known, mut iterator, mut more) = (self.api(), entries.len(), null_mut(), 0);
        // SAFETY: `iterator` and `more` outlive the operation that fills them. A key ends with a NUL
        // and a value has the length given, and both live until the iterator is ended.
        let result = unsafe {
            let op = (api.rados_create_read_op)();
            (api.rados_read_op_omap_get_vals2)(
                op,
                after.as_ptr(),
                prefix.as_ptr(),
                PAGE,
                &raw mut iterator,
                &raw mut more,
                null_mut(),
            );
            let result = (api.rados_read_op_operate)(op, self.pool(), object.as_ptr(), 0);
            let (mut key, mut value, mut len) = (null(), null(), 0);
            while result >= 0
                && (api.rados_omap_get_next2)(
                    iterator,
                    &raw mut key,
                    &raw mut value,
                    null_mut(),
                    &raw mut len,
                ) == 0
                && !key.is_null()
            {
                let value = if len == 0 {
                    &[]
                } else {
                    slice::from_raw_parts(value, len)
                };
                entries.insert(text_at(key), value.to_vec());
            }
            (api.rados_omap_get_end)(iterator);
            (api.rados_release_read_op)(op);
            result
        };
        check(result).map(|()| more != 0 && entries.len() > known)
    }
}

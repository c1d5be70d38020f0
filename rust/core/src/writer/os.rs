//! What the writer needs from the OS beyond `std`, with a stand-in where there is no `fork`.

use std::fs::File;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};

static FORKS: AtomicU64 = AtomicU64::new(0);

/// Tells a forked child from its ancestors without the system call of `getpid`.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Process(u64);

impl Process {
    pub fn current() -> Self {
        #[cfg(unix)]
        unix::watch_forks();
        Self(FORKS.load(Ordering::Relaxed))
    }
}

/// The words in a [`SharedPage`].
pub(super) const PAGE_WORDS: usize = 512;

#[cfg(unix)]
pub(super) use unix::{SharedPage, file_size_limit};

#[cfg(unix)]
mod unix {
    use std::io;
    use std::ptr::{self, NonNull};
    use std::sync::atomic::AtomicBool;

    use super::*;

    pub fn watch_forks() {
        static WATCHING: AtomicBool = AtomicBool::new(false);
        unsafe extern "C" fn in_child() {
            FORKS.fetch_add(1, Ordering::Relaxed);
        }
        if !WATCHING.load(Ordering::Relaxed) && !WATCHING.swap(true, Ordering::Relaxed) {
            // SAFETY: the handler only touches an atomic, which is allowed right after a fork.
            unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
        }
    }

    /// Zeroed words that a fork shares and does not copy.
    pub struct SharedPage(NonNull<[AtomicU64; PAGE_WORDS]>);

    // SAFETY: the page holds only atomics, and stays mapped until it is dropped.
    unsafe impl Send for SharedPage {}
    // SAFETY: as above.
    unsafe impl Sync for SharedPage {}

    impl SharedPage {
        const BYTES: usize = size_of::<[AtomicU64; PAGE_WORDS]>();

        pub fn new() -> io::Result<Self> {
            let access = libc::PROT_READ | libc::PROT_WRITE;
            let flags = libc::MAP_SHARED | libc::MAP_ANON;
            // SAFETY: a new anonymous mapping touches no existing memory.
            let start = unsafe { libc::mmap(ptr::null_mut(), Self::BYTES, access, flags, -1, 0) };
            match NonNull::new(start) {
                Some(page) if start != libc::MAP_FAILED => Ok(Self(page.cast())),
                _ => Err(io::Error::last_os_error()),
            }
        }

        pub fn words(&self) -> &[AtomicU64; PAGE_WORDS] {
            // SAFETY: the mapping is aligned, starts out as zeros and lives as long as `self`.
            unsafe { self.0.as_ref() }
        }
    }

    impl Drop for SharedPage {
        fn drop(&mut self) {
            // SAFETY: this is the mapping made in `new`, and no borrow of it outlives `self`.
            unsafe { libc::munmap(self.0.as_ptr().cast(), Self::BYTES) };
        }
    }

    /// The size past which this process may not grow a file.
    pub fn file_size_limit() -> Option<u64> {
        let mut limit = libc::rlimit {
            rlim_cur: libc::RLIM_INFINITY,
            rlim_max: libc::RLIM_INFINITY,
        };
        // SAFETY: `limit` is valid for writing; a failure leaves it unlimited.
        unsafe { libc::getrlimit(libc::RLIMIT_FSIZE, &mut limit) };
        (limit.rlim_cur != libc::RLIM_INFINITY).then_some(limit.rlim_cur as _)
    }
}

#[cfg(not(unix))]
pub(super) struct SharedPage(Box<[AtomicU64; PAGE_WORDS]>);

#[cfg(not(unix))]
impl SharedPage {
    pub fn new() -> std::io::Result<Self> {
        Ok(Self(Box::new([const { AtomicU64::new(0) }; PAGE_WORDS])))
    }

    pub fn words(&self) -> &[AtomicU64; PAGE_WORDS] {
        &self.0
    }
}

#[cfg(not(unix))]
pub(super) fn file_size_limit() -> Option<u64> {
    None
}

/// Whether `path` is known not to exist.
#[cfg(unix)]
pub(super) fn is_gone(path: &Path) -> bool {
    use std::io::{Error, ErrorKind};
    use std::os::unix::ffi::OsStrExt;

    // Not `stat`: on NFS, asking for a file's size first sends its unwritten data to the server.
    std::ffi::CString::new(path.as_os_str().as_bytes()).is_ok_and(|path| {
        // SAFETY: `path` is a NUL-terminated string that outlives the call.
        let failed = unsafe { libc::access(path.as_ptr(), libc::F_OK) } != 0;
        failed
            && matches!(
                Error::last_os_error().kind(),
                ErrorKind::NotFound | ErrorKind::NotADirectory
            )
    })
}

#[cfg(not(unix))]
pub(super) fn is_gone(path: &Path) -> bool {
    matches!(path.try_exists(), Ok(false))
}

/// Whether `file` is known to have lost its last name, and `path` to be another file.
#[cfg(unix)]
pub(super) fn is_replaced(file: &File, path: &Path) -> bool {
    use std::os::unix::fs::MetadataExt;

    // Both signs, since some mounts make up link counts and others make up inode numbers.
    file.metadata().is_ok_and(|open| {
        open.nlink() == 0 && path.metadata().is_ok_and(|named| named.ino() != open.ino())
    })
}

#[cfg(not(unix))]
pub(super) fn is_replaced(_file: &File, _path: &Path) -> bool {
    false
}

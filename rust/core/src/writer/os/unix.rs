//! Linux, macOS and their kin.

use std::fs::{File, Metadata};
use std::io::{self, ErrorKind};
use std::os::fd::IntoRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use super::{PAGE_WORDS, Process};

/// Zero until forks are being watched.
static ID: AtomicU32 = AtomicU32::new(0);
static FORKS: AtomicU32 = AtomicU32::new(0);

impl Process {
    #[inline]
    pub fn current() -> Self {
        if ID.load(Relaxed) == 0 {
            watch_forks();
        }
        Self {
            id: ID.load(Relaxed),
            forks: FORKS.load(Relaxed),
        }
    }
}

#[cold]
fn watch_forks() {
    unsafe extern "C" fn in_child() {
        ID.store(std::process::id(), Relaxed);
        FORKS.fetch_add(1, Relaxed);
    }
    if ID.swap(std::process::id(), Relaxed) == 0 {
        // SAFETY: the handler only calls `getpid` and sets atomics, as is allowed after a fork.
        unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
    }
}

/// Whether the process with this id exists and has not ended.
pub fn is_running(id: u32) -> bool {
    if let Ok(status) = std::fs::read(format!("/proc/{id}/stat")) {
        // The state follows the command's name, which is in brackets.
        let after_name = status
            .rsplit(|&byte| byte == b')')
            .next()
            .unwrap_or_default();
        return !matches!(after_name.get(1), Some(b'Z' | b'X'));
    }
    // A process that has ended but was not waited for takes signals, yet has no group.
    // SAFETY: the call only looks the process up.
    unsafe { libc::getpgid(id as libc::pid_t) >= 0 }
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
    // SAFETY: `limit` is valid for writing.
    soft_limit(|limit| unsafe { libc::getrlimit(libc::RLIMIT_FSIZE, limit) })
}

/// How many descriptors this process may have.
pub fn descriptor_limit() -> Option<u64> {
    // SAFETY: `limit` is valid for writing.
    soft_limit(|limit| unsafe { libc::getrlimit(libc::RLIMIT_NOFILE, limit) })
}

fn soft_limit(get: impl FnOnce(&mut libc::rlimit) -> libc::c_int) -> Option<u64> {
    let mut limit = libc::rlimit {
        rlim_cur: 0,
        rlim_max: 0,
    };
    (get(&mut limit) == 0 && limit.rlim_cur != libc::RLIM_INFINITY).then_some(limit.rlim_cur as _)
}

pub fn file_too_large() -> io::Error {
    io::Error::from_raw_os_error(libc::EFBIG)
}

/// Closes a file and reports the error, which dropping it would not. Mounts send data only now.
pub fn close(file: File) -> io::Result<()> {
    // SAFETY: the descriptor was the file's own, and is not used again even after an error.
    let failed = unsafe { libc::close(file.into_raw_fd()) } != 0;
    let error = failed.then(io::Error::last_os_error);
    error
        .filter(|error| error.kind() != ErrorKind::Interrupted)
        .map_or(Ok(()), Err)
}

/// Sets aside space for `bytes` more, where the OS can. The file's size stays as it is.
pub fn reserve(file: &File, bytes: usize) -> io::Result<()> {
    #[cfg(target_os = "linux")]
    {
        use std::os::fd::AsRawFd;
        let (mode, end) = (libc::FALLOC_FL_KEEP_SIZE, file.metadata()?.len());
        // SAFETY: the descriptor is open, and no memory is passed.
        let failed = unsafe { libc::fallocate(file.as_raw_fd(), mode, end as _, bytes as _) } != 0;
        let error = io::Error::last_os_error();
        if failed
            && matches!(
                error.kind(),
                ErrorKind::StorageFull | ErrorKind::QuotaExceeded
            )
        {
            return Err(error);
        }
    }
    let _ = (file, bytes);
    Ok(())
}

/// Whether this is how a mounted bucket says that it cannot continue an existing object.
pub fn is_refusal_to_append(error: &io::Error) -> bool {
    let codes = [
        libc::EPERM,
        libc::EOPNOTSUPP,
        libc::ESPIPE,
        libc::EINVAL,
        libc::EBADF,
    ];
    error
        .raw_os_error()
        .is_some_and(|code| codes.contains(&code))
}

/// Whether `path` is known not to exist.
pub fn is_gone(path: &Path) -> bool {
    // Not `stat`: on NFS, asking for a file's times first sends its unwritten data to the server.
    std::ffi::CString::new(path.as_os_str().as_bytes()).is_ok_and(|path| {
        // SAFETY: `path` is a NUL-terminated string that outlives the call.
        let failed = unsafe { libc::access(path.as_ptr(), libc::F_OK) } != 0;
        let kind = io::Error::last_os_error().kind();
        failed && matches!(kind, ErrorKind::NotFound | ErrorKind::NotADirectory)
    })
}

/// Whether a directory is on another device than its parent.
pub fn is_mount_point(path: &Path) -> io::Result<bool> {
    // With the dot, an automounter brings back a mount that has expired.
    let device = path.join(".").metadata()?.dev();
    Ok(device != path.parent().unwrap_or(path).metadata()?.dev())
}

/// Whether an open file still has a name. Asks for the link count alone: `File::metadata` also asks
/// for the times, and NFS sends a file's unwritten data to the server to learn those.
#[cfg(target_os = "linux")]
pub fn is_known_to_be_linked(file: &File) -> bool {
    use std::os::fd::AsRawFd;

    /// The kernel's `struct statx`. Older C libraries have neither that nor the function.
    #[derive(Default)]
    #[repr(C)]
    struct Status {
        answered: u32,
        before: [u32; 3],
        links: u32,
        after: [u32; 3],
        rest: [u64; 28],
    }
    const _: () = assert!(size_of::<Status>() == 256);
    const STATX_NLINK: u32 = 4;

    let (descriptor, mut status) = (file.as_raw_fd(), Status::default());
    let (path, flags) = (c"".as_ptr(), libc::AT_EMPTY_PATH);
    // SAFETY: the descriptor is open, `path` ends in NUL, and `status` has the kernel's size.
    let result = unsafe {
        libc::syscall(
            libc::SYS_statx,
            descriptor,
            path,
            flags,
            STATX_NLINK,
            &raw mut status,
        )
    };
    result == 0 && status.answered & STATX_NLINK != 0 && status.links > 0
}

#[cfg(not(target_os = "linux"))]
pub fn is_known_to_be_linked(_file: &File) -> bool {
    false
}

pub fn is_unlinked(file: &Metadata) -> bool {
    file.nlink() == 0
}

pub fn is_same_file(one: &Metadata, other: &Metadata) -> bool {
    one.ino() == other.ino()
}

/// A write sets both times, and a deletion only the time of change.
pub fn was_changed_after_writing(file: &Metadata) -> bool {
    (file.ctime(), file.ctime_nsec()) > (file.mtime(), file.mtime_nsec())
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn the_link_count_tells_a_deleted_file() {
        let path = std::env::temp_dir().join(format!("tallyboard-links-{}", std::process::id()));
        let file = File::create(&path).unwrap();
        assert!(is_known_to_be_linked(&file));
        std::fs::remove_file(&path).unwrap();
        assert!(!is_known_to_be_linked(&file));
    }
}

//! Windows: there is no `fork`, there are no limits, and an open file keeps its name.

use std::fs::{File, Metadata};
use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::atomic::AtomicU64;

use super::{PAGE_WORDS, Process};

impl Process {
    pub fn current() -> Self {
        Self {
            id: std::process::id(),
            forks: 0,
        }
    }
}

/// Whether the process with this id is running. Only this one shares a log here.
pub fn is_running(id: u32) -> bool {
    id == std::process::id()
}

pub struct SharedPage(Box<[AtomicU64; PAGE_WORDS]>);

impl SharedPage {
    pub fn new() -> io::Result<Self> {
        Ok(Self(Box::new([const { AtomicU64::new(0) }; PAGE_WORDS])))
    }

    pub fn words(&self) -> &[AtomicU64; PAGE_WORDS] {
        &self.0
    }
}

pub fn file_size_limit() -> Option<u64> {
    None
}

pub fn descriptor_limit() -> Option<u64> {
    None
}

pub fn file_too_large() -> io::Error {
    ErrorKind::FileTooLarge.into()
}

pub fn close(file: File) -> io::Result<()> {
    drop(file);
    Ok(())
}

pub fn reserve(_file: &File, _bytes: usize) -> io::Result<()> {
    Ok(())
}

pub fn is_refusal_to_append(error: &io::Error) -> bool {
    error.kind() == ErrorKind::Unsupported
}

pub fn is_gone(path: &Path) -> bool {
    matches!(path.try_exists(), Ok(false))
}

/// A share that has gone leaves no directory to write to by mistake.
pub fn is_mount_point(_path: &Path) -> io::Result<bool> {
    Ok(false)
}

pub fn is_known_to_be_linked(_file: &File) -> bool {
    false
}

/// Unknown here, so that a file whose name is gone counts as deleted.
pub fn is_unlinked(_file: &Metadata) -> bool {
    true
}

pub fn is_same_file(_one: &Metadata, _other: &Metadata) -> bool {
    true
}

pub fn was_changed_after_writing(_file: &Metadata) -> bool {
    false
}

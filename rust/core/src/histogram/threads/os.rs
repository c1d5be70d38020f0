//! What threads need from the operating system.

/// Whether this much memory can be had. Starting a thread makes small allocations, in Rust and in
/// the C library, whose failure aborts the process. So it starts only if plenty is left for those.
#[cfg(unix)]
pub fn has_room(bytes: usize) -> bool {
    let (access, flags) = (
        libc::PROT_READ | libc::PROT_WRITE,
        libc::MAP_PRIVATE | libc::MAP_ANON,
    );
    // SAFETY: the mapping is new, and is removed without having been used.
    unsafe {
        let start = libc::mmap(std::ptr::null_mut(), bytes, access, flags, -1, 0);
        start != libc::MAP_FAILED && libc::munmap(start, bytes) == 0
    }
}

#[cfg(not(unix))]
pub fn has_room(bytes: usize) -> bool {
    crate::error::try_with_capacity::<u8>(bytes)
        .map(std::hint::black_box)
        .is_ok()
}

/// How a thread rounds, and whether it reads subnormal numbers as zero.
///
/// `torch.set_flush_denormal` changes that for its caller alone. All threads of a reduction use the
/// caller's mode, or a result would depend on which thread took which chunk.
#[repr(C, align(16))]
pub struct FloatMode(
    /// Larger than any system's `fenv_t`.
    [u8; 128],
);

// The C library has these on every system that we build for.
unsafe extern "C" {
    fn fegetenv(mode: *mut FloatMode) -> std::ffi::c_int;
    fn fesetenv(mode: *const FloatMode) -> std::ffi::c_int;
}

impl FloatMode {
    pub fn current() -> Self {
        let mut mode = Self([0; 128]);
        // SAFETY: `mode` has room for a `fenv_t`.
        unsafe { fegetenv(&mut mode) };
        mode
    }

    /// Runs `work` in this mode, and puts the thread's own back.
    pub fn during<T>(&self, work: impl FnOnce() -> T) -> T {
        let own = Self::current();
        // SAFETY: `fegetenv` filled the mode, and the caller's thread runs the same code in it.
        unsafe { fesetenv(self) };
        let result = work();
        // SAFETY: as above.
        unsafe { fesetenv(&own) };
        result
    }
}

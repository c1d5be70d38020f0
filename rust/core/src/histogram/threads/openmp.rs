//! Borrows the calling thread's team from GNU OpenMP, if the process has loaded that library.
//!
//! A parallel region is only safe if its team is there already, and OpenMP cannot be asked that:
//!
//! - In a forked child the library waits for ever for the parent's workers.
//! - It starts any worker that is missing, and ends the process if it cannot.
//! - A team that we left behind would make torch hang in children that are forked later.
//!
//! So a team is first identified, with care, by the id of its last worker. From then on it is used
//! whenever that worker is on a core, which shows both that it exists and that it spins.

use std::cell::Cell;
use std::ffi::{CStr, c_int, c_uint, c_void};
use std::sync::Mutex;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use std::{fs, mem, process, ptr, thread};

use libc::pid_t;

use super::{Task, os};

/// After a search for the team, other threads work this many times as long before the next one.
const SEARCH_RARITY: u32 = 50;
/// A search that took longer than this has mostly waited for a core.
const LONGEST_SEARCH: Duration = Duration::from_millis(1);
/// The usual stack of an OpenMP worker.
const WORKER_STACK_BYTES: usize = 8 << 20;

thread_local! {
    /// Each thread that starts parallel regions has a team of its own.
    static TEAM: Cell<Option<Team>> = const { Cell::new(None) };
    static UNTIL_SEARCH: Cell<Duration> = const { Cell::new(Duration::ZERO) };
}

/// Runs `task` on each thread of the team if that spins, and says so. Or else calls `instead`.
pub fn run_or(task: Task, instead: impl FnOnce()) -> bool {
    if let Some(team) = spinning_team() {
        team.library.run(task);
        return true;
    }
    let started = Instant::now();
    instead();
    UNTIL_SEARCH.set(UNTIL_SEARCH.get().saturating_sub(started.elapsed()));
    false
}

fn spinning_team() -> Option<Team> {
    if let Some(team) = TEAM.get().filter(Team::is_current)
        && let Some(spins) = is_on_a_core(team.last_worker)
    {
        return spins.then_some(team);
    }
    TEAM.set(None);
    if UNTIL_SEARCH.get().is_zero() {
        let started = Instant::now();
        TEAM.set(Team::find());
        UNTIL_SEARCH.set(started.elapsed().min(LONGEST_SEARCH) * SEARCH_RARITY);
    }
    TEAM.get()
}

#[derive(Clone, Copy)]
struct Team {
    library: Library,
    process: u32,
    size: usize,
    /// A team that shrinks loses its last workers first.
    last_worker: pid_t,
}

impl Team {
    fn is_current(&self) -> bool {
        self.process == process::id() && self.library.team_size() == self.size
    }

    fn find() -> Option<Self> {
        let library = Library::loaded()?;
        let size = library.team_size();
        if size < 2 || may_be_forked() {
            return None;
        }
        let others = other_threads()?;
        let running = others
            .iter()
            .filter(|&&id| is_on_a_core(id) == Some(true))
            .count();
        if running < size - 1 || !can_start_workers(size - 1) {
            return None;
        }
        // Enough threads are running to be the team. An empty region shows whether they are.
        let last_worker = AtomicI32::new(0);
        library.run(&|seat| {
            if seat == size - 1 {
                last_worker.store(thread_id(), Relaxed);
            }
        });
        let last_worker = last_worker.into_inner();
        if !others.contains(&last_worker) {
            library.end_team();
            return None;
        }
        Some(Self {
            library,
            process: process::id(),
            size,
            last_worker,
        })
    }
}

type Region = extern "C" fn(*mut c_void);

#[derive(Clone, Copy)]
struct Library {
    parallel: unsafe extern "C" fn(Region, *mut c_void, c_uint, c_uint),
    max_threads: extern "C" fn() -> c_int,
    thread_num: extern "C" fn() -> c_int,
    level: extern "C" fn() -> c_int,
    pause_all: extern "C" fn(c_int) -> c_int,
}

impl Library {
    /// Loads nothing. A library that is found is never closed, so its functions stay valid.
    #[expect(
        clippy::missing_transmute_annotations,
        reason = "the fields give the types"
    )]
    fn loaded() -> Option<Self> {
        let flags = libc::RTLD_LAZY | libc::RTLD_NOLOAD;
        // SAFETY: the name ends with a zero, and no code is loaded or run.
        let handle = ptr::NonNull::new(unsafe { libc::dlopen(c"libgomp.so.1".as_ptr(), flags) })?;
        // SAFETY: the handle is open, and the name ends with a zero.
        let symbol =
            |name: &CStr| ptr::NonNull::new(unsafe { libc::dlsym(handle.as_ptr(), name.as_ptr()) });
        // conda puts LLVM's runtime under this name, and that manages its threads differently.
        if symbol(c"__kmpc_fork_call").is_some() {
            return None;
        }
        // SAFETY: these are the signatures of libgomp's ABI.
        unsafe {
            Some(Self {
                parallel: mem::transmute(symbol(c"GOMP_parallel")?),
                max_threads: mem::transmute(symbol(c"omp_get_max_threads")?),
                thread_num: mem::transmute(symbol(c"omp_get_thread_num")?),
                level: mem::transmute(symbol(c"omp_get_level")?),
                pause_all: mem::transmute(symbol(c"omp_pause_resource_all")?),
            })
        }
    }

    /// The size that torch's next region would have. Inside a region there is no team to borrow.
    fn team_size(self) -> usize {
        match (self.level)() {
            0 => (self.max_threads)() as usize,
            _ => 1,
        }
    }

    /// Uses the whole team, since a smaller region would end the other workers.
    fn run(self, task: Task) {
        extern "C" fn region(data: *mut c_void) {
            // SAFETY: `run` passes this pair, which outlives the region.
            let (library, task) = unsafe { *data.cast::<(Library, Task)>() };
            task((library.thread_num)() as usize);
        }
        let mut data = (self, task);
        // SAFETY: a task never unwinds, and the call returns when all threads have finished it.
        unsafe { (self.parallel)(region, (&raw mut data).cast(), 0, 0) };
    }

    fn end_team(self) {
        const SOFT: c_int = 1;
        (self.pause_all)(SOFT);
    }
}

/// Whether this process was forked and has run no new program since. The kernel knows that even if
/// the fork came before this library was loaded.
fn may_be_forked() -> bool {
    const PF_FORKNOEXEC: u32 = 0x40;
    let flags = || {
        let status = fs::read("/proc/self/stat").ok()?;
        // The flags are the seventh field after the command's name, which is in brackets.
        let after_name = status.rsplit(|&byte| byte == b')').next()?;
        let field = str::from_utf8(after_name).ok()?.split_whitespace().nth(6)?;
        field.parse::<u32>().ok()
    };
    // Sandboxes that only imitate Linux give zero.
    flags().is_none_or(|flags| flags == 0 || flags & PF_FORKNOEXEC != 0)
}

fn other_threads() -> Option<Vec<pid_t>> {
    let (entries, own) = (fs::read_dir("/proc/self/task").ok()?, thread_id());
    let ids = entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    Some(ids.filter(|&id| id != own).collect())
}

fn thread_id() -> pid_t {
    // SAFETY: the call has no arguments. Older C libraries have no function for it.
    unsafe { libc::syscall(libc::SYS_gettid) as pid_t }
}

/// Whether the thread's CPU time advances. `None` unless it is alive and of this process.
fn is_on_a_core(thread: pid_t) -> Option<bool> {
    // Linux's number for the clock of one thread, as `pthread_getcpuclockid` makes it.
    let clock = (!thread << 3) | 6;
    // SAFETY: zeros are a valid time, and the call only writes to it.
    let cpu_time = || unsafe {
        let mut time: libc::timespec = mem::zeroed();
        (libc::clock_gettime(clock, &mut time) == 0).then_some((time.tv_sec, time.tv_nsec))
    };
    Some(cpu_time()? < cpu_time()?)
}

/// Tries it, since threads can be limited in many ways. Twice as many leave a margin.
fn can_start_workers(count: usize) -> bool {
    let gate = Mutex::new(());
    os::has_room(4 * count * WORKER_STACK_BYTES)
        && thread::scope(|scope| {
            let closed = gate.lock();
            let start = |_| {
                let builder = thread::Builder::new().stack_size(WORKER_STACK_BYTES);
                builder.spawn_scoped(scope, || drop(gate.lock())).ok()
            };
            let started: Vec<_> = (0..2 * count).map_while(start).collect();
            drop(closed);
            started.into_iter().flat_map(|thread| thread.join()).count() == 2 * count
        })
}

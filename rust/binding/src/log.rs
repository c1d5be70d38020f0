//! The event log of one directory.
//!
//! Appends keep the GIL. One takes a microsecond, while getting the GIL back from a busy thread
//! takes five milliseconds. No Python code runs under the log's lock either, so `os.fork`, signal
//! handlers and finalizers never find it held.

use std::ffi::{CString, OsString};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use tallyboard_core::format::messages::{Bytes, Event, HistogramProto, Image, Value};
use tallyboard_core::format::record::Body;
use tallyboard_core::format::scalar::ScalarEvent;
use tallyboard_core::writer::{self, Medium, Naming};

use crate::arguments::{self, Any};
use crate::errors::{TallyboardWarning, guarded};
use crate::guards::Guard;
use crate::histogram::Histogram;
use crate::image::to_bytes;
use crate::memory::vec_for;
use crate::pace::Pace;
use crate::plain;

struct Inner {
    /// `None` checks events and drops them.
    log: Option<writer::EventLog>,
    tap: Option<Py<PyAny>>,
    /// Whether Python has prepared the log, and has not missed anything since.
    prepared: bool,
    /// What must still hold for that preparation to be valid.
    guards: Arc<[Guard]>,
}

/// Appends events to the files of one directory.
#[pyclass(frozen, weakref, module = "tallyboard._native")]
pub struct EventLog {
    directory: PathBuf,
    inner: Mutex<Inner>,
}

#[pymethods]
impl EventLog {
    #[new]
    #[pyo3(signature = (directory, host, suffix, purge, spool=None, pace=None))]
    fn new(
        directory: Option<PathBuf>,
        host: &str,
        suffix: &str,
        purge: &Any,
        spool: Option<PathBuf>,
        pace: Option<&Pace>,
    ) -> PyResult<Self> {
        let purge = (!purge.is_none())
            .then(|| arguments::step(purge))
            .transpose()?;
        let naming = |path| Naming::new(path, host, suffix);
        let create = |path, medium| writer::EventLog::new(naming(path)?, medium, purge);
        let log = guarded(|| match (&directory, &spool, pace) {
            (Some(path), Some(spool), Some(pace)) => {
                let log = create(path, Medium::Mount(pace.0.clone()))?;
                log.with_spool(naming(spool)?).map(Some)
            }
            (Some(path), _, Some(pace)) => create(path, Medium::Mount(pace.0.clone())).map(Some),
            (Some(path), _, None) => create(path, Medium::Local).map(Some),
            (None, spool, _) => spool
                .as_ref()
                .map(|path| create(path, Medium::Spool))
                .transpose(),
        })?;
        let (tap, prepared, guards) = (None, false, Arc::from([]));
        Ok(Self {
            directory: directory.or(spool).unwrap_or_default(),
            inner: Mutex::new(Inner {
                log,
                tap,
                prepared,
                guards,
            }),
        })
    }

    #[pyo3(signature = (pin=false))]
    fn open(&self, py: Python, pin: bool) -> PyResult<Option<OsString>> {
        self.with_log(py, |log| Ok(Some(log.open(pin)?.into_os_string())))
    }

    fn flush(&self, py: Python) -> PyResult<()> {
        self.with_log(py, writer::EventLog::flush)
    }

    fn close(&self, py: Python) -> PyResult<()> {
        let flushed = self.flush(py);
        flushed.and(self.release(py, 0))
    }

    fn publish(&self, py: Python, end_from: u64) -> PyResult<()> {
        if self.is_spooled() {
            Ok(())
        } else {
            self.release(py, end_from)
        }
    }

    fn close_left_behind(&self, py: Python) -> PyResult<()> {
        let Some(mut log) = self.with_log(py, |log| Ok(log.take_left_behind()))? else {
            return Ok(());
        };
        py.detach(move || guarded(|| log.flush().and(log.release(u64::MAX).close())))
    }

    fn named_like_its_files(&self, name: &str) -> bool {
        (self.lock().log.as_ref()).is_some_and(|log| name.contains(&log.naming().mark()))
    }

    fn is_spooled(&self) -> bool {
        (self.lock().log.as_ref()).is_some_and(|log| matches!(log.medium(), Medium::Spool))
    }

    fn should_divert(&self) -> bool {
        (self.lock().log.as_ref()).is_some_and(writer::EventLog::should_divert)
    }

    fn divert(&self) {
        self.lock().log.as_mut().map(writer::EventLog::divert);
    }

    fn give_up_spool(&self) {
        self.lock()
            .log
            .as_mut()
            .map(writer::EventLog::give_up_spool);
    }

    fn batch(slf: Py<Self>) -> Batch {
        Batch(slf)
    }

    fn set_tap(&self, tap: Option<Py<PyAny>>) {
        // Dropping the old one can run Python code, so the lock is released first.
        let old = std::mem::replace(&mut self.lock().tap, tap);
        drop(old);
    }

    fn set_ready(&self, guards: Option<Vec<Guard>>) {
        let mut inner = self.lock();
        inner.prepared = guards.is_some();
        let old = std::mem::replace(&mut inner.guards, guards.unwrap_or_default().into());
        drop(inner);
        drop(old);
    }

    #[inline(always)]
    fn is_ready(&self, py: Python) -> bool {
        let inner = self.lock();
        if !inner.prepared
            || inner
                .log
                .as_ref()
                .is_some_and(writer::EventLog::should_divert)
        {
            return false;
        }
        let guards = inner.guards.clone();
        drop(inner);
        guards.iter().all(|guard| guard.holds(py))
    }

    fn plain_scalar(&self, tag: &Any, value: &Any, step: &Any, time: &Any) -> PyResult<bool> {
        let py = tag.py();
        if let Some((tag, step, wall_time)) = plain::moment(tag, step, time)
            && let Some(value) = plain::number(value)?
            && self.is_ready(py)
        {
            self.append(
                py,
                &ScalarEvent {
                    wall_time,
                    step,
                    tag,
                    value,
                },
            )?;
            return Ok(true);
        }
        Ok(false)
    }

    fn plain_histogram(&self, tag: &Any, values: &Any, step: &Any, time: &Any) -> PyResult<bool> {
        let py = tag.py();
        if let Some((tag, step, time)) = plain::moment(tag, step, time)
            && let Some(histogram) = plain::histogram(values)?
            && let Some(event) =
                guarded(|| histogram_event(tag, &histogram, (step, time)).transpose())?
            && self.is_ready(py)
        {
            self.append(py, &event)?;
            return Ok(true);
        }
        Ok(false)
    }

    fn scalar(&self, tag: &Any, value: f64, step: &Any, time: &Any) -> PyResult<()> {
        self.add(Value::scalar(arguments::tag(tag)?, value), step, time)
    }

    fn described_scalar(
        &self,
        tag: &Any,
        value: f64,
        name: String,
        description: String,
        step: &Any,
        time: &Any,
    ) -> PyResult<()> {
        let value = Value::described_scalar(arguments::tag(tag)?, value, name, description);
        self.add(value, step, time)
    }

    fn tensor_scalar(
        &self,
        tag: &Any,
        value: f64,
        double_precision: bool,
        step: &Any,
        time: &Any,
    ) -> PyResult<()> {
        let value = Value::tensor_scalar(arguments::tag(tag)?, value, double_precision);
        self.add(value, step, time)
    }

    fn text(&self, tag: &Any, text: &str, step: &Any, time: &Any) -> PyResult<()> {
        let tag = arguments::tag(tag)?;
        self.add(guarded(|| Value::text(tag, text))?, step, time)
    }

    fn image(
        &self,
        tag: &Any,
        file: PyBackedBytes,
        shape: [i32; 3],
        step: &Any,
        time: &Any,
    ) -> PyResult<()> {
        let [height, width, colorspace] = shape;
        let image = Image {
            height,
            width,
            colorspace,
            encoded_image_string: Bytes::from_owner(file),
        };
        self.add(Value::image(arguments::tag(tag)?, image), step, time)
    }

    fn histogram(&self, tag: &Any, of: &Histogram, step: &Any, time: &Any) -> PyResult<bool> {
        let (py, tag) = (tag.py(), arguments::tag(tag)?);
        let moment = Self::check_moment(step, time)?;
        let event = guarded(|| histogram_event(&tag, &of.0, moment).transpose())?;
        event.map_or(Ok(false), |event| self.append(py, &event).map(|()| true))
    }

    fn histograms(
        &self,
        all: Vec<(String, Py<Histogram>)>,
        step: &Any,
        time: &Any,
    ) -> PyResult<Vec<bool>> {
        let (py, moment) = (step.py(), Self::check_moment(step, time)?);
        let events = all
            .iter()
            .filter_map(|(tag, of)| histogram_event(tag, &of.get().0, moment));
        self.with_log(py, |log| log.append_all(events.clone()))?;
        if self.lock().tap.is_some() {
            for event in events {
                self.show_to_tap(py, &guarded(|| event)?)?;
            }
        }
        Ok(all
            .iter()
            .map(|(_, of)| of.get().0.trimmed().is_some())
            .collect())
    }

    fn raw_histogram(
        &self,
        tag: &Any,
        stats: [f64; 5],
        limits: &[u8],
        counts: &[u8],
        step: &Any,
        time: &Any,
    ) -> PyResult<()> {
        let ([min, max, num, sum, sum_squares], tag) = (stats, arguments::tag(tag)?);
        let proto = HistogramProto {
            min,
            max,
            num,
            sum,
            sum_squares,
            bucket_limit: arguments::numbers(limits)?,
            bucket: arguments::numbers(counts)?,
        };
        self.add(guarded(|| Value::histogram(tag, proto))?, step, time)
    }

    fn event(&self, py: Python, encoded: &[u8]) -> PyResult<()> {
        self.append(py, encoded)
    }

    #[staticmethod]
    fn check_tag(tag: &Any) -> PyResult<String> {
        arguments::tag(tag)
    }

    #[staticmethod]
    fn check_moment(step: &Any, time: &Any) -> PyResult<(i64, f64)> {
        let (step, time) = (arguments::step(step)?, arguments::wall_time(time)?);
        guarded(|| Event::check_wall_time(time))?;
        Ok((step, time))
    }
}

impl EventLog {
    pub fn add(&self, value: Value, step: &Any, time: &Any) -> PyResult<()> {
        self.append(step.py(), &event_of(value, step, time)?)
    }

    #[inline(always)]
    fn append(&self, py: Python, event: &(impl Body + ?Sized)) -> PyResult<()> {
        self.with_log(py, |log| log.append(event))?;
        self.show_to_tap(py, event)
    }

    #[inline(always)]
    fn show_to_tap(&self, py: Python, event: &(impl Body + ?Sized)) -> PyResult<()> {
        let tap = self.lock().tap.as_ref().map(|tap| tap.clone_ref(py));
        if let Some(tap) = tap {
            let mut encoded = vec_for(event.size())?;
            event.write_to(&mut encoded);
            tap.call1(py, (to_bytes(py, &encoded)?,))?;
        }
        Ok(())
    }

    /// Closing a file on a mount waits for the server, so that is done without the GIL and the lock.
    fn release(&self, py: Python, end_from: u64) -> PyResult<()> {
        let release = |log: &mut writer::EventLog| {
            let is_mount = matches!(log.medium(), Medium::Mount(_));
            Ok(Some((log.release(end_from), is_mount)))
        };
        match self.with_log(py, release)? {
            Some((file, true)) => py.detach(|| guarded(|| file.close())),
            Some((file, false)) => guarded(|| file.close()),
            None => Ok(()),
        }
    }

    #[inline(always)]
    fn with_log<T: Default>(
        &self,
        py: Python,
        action: impl FnOnce(&mut writer::EventLog) -> tallyboard_core::Result<T>,
    ) -> PyResult<T> {
        let mut inner = self.lock();
        let Some(log) = &mut inner.log else {
            return Ok(T::default());
        };
        let (result, news) = (guarded(|| action(log)), log.take_news());
        inner.prepared &= !(news.sealed || news.recreated);
        drop(inner);
        if news.recreated {
            self.warn_of_deletion(py)?;
        }
        result
    }

    #[cold]
    fn warn_of_deletion(&self, py: Python) -> PyResult<()> {
        let directory = self.directory.display();
        let message = format!(
            "the event file in {directory} was deleted; logging goes on in a new one, \
             without the earlier events"
        );
        PyErr::warn(
            py,
            &py.get_type::<TallyboardWarning>(),
            &CString::new(message)?,
            2,
        )
    }

    fn lock(&self) -> MutexGuard<'_, Inner> {
        self.inner.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// `None` if no bucket holds a value.
fn histogram_event(
    tag: &str,
    of: &tallyboard_core::histogram::Histogram,
    (step, time): (i64, f64),
) -> Option<tallyboard_core::Result<Event>> {
    let event = |proto| Event::of_value(Value::histogram(tag.into(), proto)?, step, time);
    of.to_proto().transpose().map(|proto| proto.and_then(event))
}

fn event_of(value: Value, step: &Any, time: &Any) -> PyResult<Event> {
    let (step, time) = (arguments::step(step)?, arguments::wall_time(time)?);
    guarded(|| Event::of_value(value, step, time))
}

/// The context manager of a batch. It is native so that Ctrl-C cannot land half way through it.
#[pyclass(frozen, module = "tallyboard._native")]
pub struct Batch(Py<EventLog>);

#[pymethods]
impl Batch {
    fn __enter__(&self, py: Python) -> PyResult<()> {
        self.0.get().with_log(py, |log| {
            log.begin_batch();
            Ok(())
        })
    }

    fn __exit__(&self, kind: &Any, _error: &Any, _traceback: &Any) -> PyResult<()> {
        self.0
            .get()
            .with_log(kind.py(), writer::EventLog::end_batch)
    }
}

//! The reader, from bytes to rows, with no Python.

use std::num::NonZero;

use tallyboard_core::format::messages::{Event, HistogramProto, SessionLog, Value, What};
use tallyboard_core::format::record;
use tallyboard_core::reader::{
    Audit, Cause, Columns, Damage, Edit, Kind, Merge, Overview, Point, Problem, Rewrite, Rows, Sink,
};

fn of(what: What, step: i64, wall_time: f64) -> Event {
    let what = Some(what);
    Event {
        wall_time,
        step,
        what,
    }
}

fn header(time: f64) -> Event {
    of(What::FileVersion("brain.Event:2".into()), 0, time)
}

fn marker(step: i64, time: f64) -> Event {
    of(What::SessionLog(SessionLog { status: 1 }), step, time)
}

fn scalar(step: i64, time: f64, value: f64) -> Event {
    Event::of_value(Value::scalar("x".into(), value), step, time).unwrap()
}

fn framed(events: impl IntoIterator<Item = Event>) -> Vec<u8> {
    let mut file = Vec::new();
    for event in events {
        record::frame(&mut file, &event).unwrap();
    }
    file
}

/// A writer that begins at `start` and logs a step each second. Each value is its wall time.
fn writer(start: f64, steps: impl IntoIterator<Item = i64>) -> Vec<u8> {
    let times = (1..).map(|second| start + f64::from(second));
    let points = steps.into_iter().zip(times);
    let points = points.map(|(step, time)| scalar(step, time, time));
    framed([header(start)].into_iter().chain(points))
}

fn feed(files: &[Vec<u8>], window: usize, sink: &mut impl Sink) -> Vec<Damage> {
    let (mut merge, mut damage) = (Merge::new(true), Vec::new());
    let listed = Vec::from_iter(files.iter().map(|file| ("tfevents", file.len() as u64)));
    merge.extend(&listed).unwrap();
    while let Some(wanted) = merge.run(sink, &mut damage).unwrap() {
        let file = &files[wanted.file];
        let rest = &file[wanted.offset as usize..];
        let window = &rest[..rest.len().min(window.max(wanted.least))];
        merge.supply(window, file.len() as u64).unwrap();
    }
    damage
}

fn columns(kind: Kind) -> Columns {
    Columns::new(kind, Box::new(|_| Ok(true)), false)
}

/// The rows, and how many points were superseded.
fn read(files: &[Vec<u8>], kind: Kind) -> (Rows, u64) {
    let mut sink = columns(kind);
    assert_eq!(feed(files, 64, &mut sink), []);
    let (_, left_out) = sink.end_run().unwrap();
    let superseded = left_out.iter().map(|tag| tag.superseded).sum();
    (sink.take_rows(), superseded)
}

fn steps(files: &[Vec<u8>]) -> (Vec<i64>, u64) {
    let (rows, superseded) = read(files, Kind::Scalar);
    (rows.steps, superseded)
}

fn rewritten(files: &[Vec<u8>], every: u64) -> Vec<u8> {
    let every = NonZero::new(every).unwrap();
    let edit = move |tag: &str| {
        let name = tag.to_owned();
        Ok(Some(Edit { name, every }))
    };
    let mut sink = Rewrite::new(Box::new(edit), false);
    feed(files, 64, &mut sink);
    while sink.end_pass().unwrap() {
        feed(files, 64, &mut sink);
    }
    sink.take_output()
}

#[test]
fn files_are_merged_by_wall_time_whatever_the_window() {
    let files = [0, 1, 2].map(|n| writer(10.0 + n as f64 / 4.0, (n..30).step_by(3)));
    for window in 1..200 {
        let mut sink = columns(Kind::Scalar);
        assert_eq!(feed(&files, window, &mut sink), []);
        sink.end_run().unwrap();
        assert_eq!(sink.take_rows().steps, Vec::from_iter(0..30));
    }
}

#[test]
fn files_that_follow_each_other_hold_one_window_at_a_time() {
    let files = Vec::from_iter((1..50).map(|n| writer(100.0 * n as f64, [n])));
    let (mut merge, mut sink) = (Merge::new(true), Overview::default());
    let listed = Vec::from_iter(files.iter().map(|file| ("tfevents", file.len() as u64)));
    merge.extend(&listed).unwrap();
    while let Some(wanted) = merge.run(&mut sink, &mut Vec::new()).unwrap() {
        assert_eq!(wanted.held, 0);
        let file = &files[wanted.file];
        (merge.supply(&file[wanted.offset as usize..], file.len() as u64)).unwrap();
    }
    let (_, _, line) = sink.lines().next().unwrap();
    assert_eq!((line.count, line.last_step), (49, 49));
}

#[test]
fn damage_is_placed_in_its_file_and_costs_one_record() {
    let mut files = [writer(10.0, 0..3), writer(20.0, 3..6)];
    let (start, end) = (writer(20.0, 3..4).len(), writer(20.0, 3..5).len());
    files[1][start + 20] ^= 1;
    let expected = Damage {
        file: 1,
        offset: start as u64,
        size: (end - start) as u64,
        cause: Cause::Checksum,
    };
    let mut sink = columns(Kind::Scalar);
    assert_eq!(feed(&files, 16, &mut sink), [expected]);
    sink.end_run().unwrap();
    assert_eq!(sink.take_rows().steps, [0, 1, 2, 3, 5]);
}

#[test]
fn only_a_writer_that_begins_after_another_has_ended_is_a_restart() {
    let first = || writer(10.0, 0..4);
    assert_eq!(
        steps(&[first(), writer(14.0, [3, 4])]),
        (vec![0, 1, 2, 3, 4], 1)
    );
    assert_eq!(
        steps(&[writer(14.0, [2, 3]), first()]),
        (vec![0, 1, 2, 3], 2)
    );
    assert_eq!(
        steps(&[first(), writer(13.5, [3, 4])]),
        (vec![0, 1, 2, 3, 3, 4], 0)
    );
    // Files that were joined with `cat` are still two writers.
    assert_eq!(
        steps(&[[writer(14.0, [2, 3]), first()].concat()]),
        (vec![2, 3, 0, 1], 2)
    );
}

/// One writer's points and markers, with a clock that may jump, beside the rule in its plain form.
#[test]
fn within_a_writer_only_what_is_earlier_in_both_ways_is_superseded() {
    let mut rng = fastrand::Rng::with_seed(0);
    for round in 0..2000 {
        let clock_jumps = round % 2 == 1;
        let (mut events, mut alive) = (Vec::new(), Vec::<(i64, f64, f64)>::new());
        let (mut time, mut previous) = (1000.0, i64::MIN);
        for number in 0..rng.u32(1..30) {
            time += f64::from(rng.i32(if clock_jumps { -3..4 } else { 0..3 }));
            let (step, is_marker) = (rng.i64(0..12), rng.u32(0..6) == 0);
            if is_marker || step < previous {
                alive.retain(|point| point.0 < step || point.1 > time);
            }
            if is_marker {
                events.push(marker(step, time));
            } else {
                events.push(scalar(step, time, number.into()));
                alive.push((step, time, number.into()));
                previous = step;
            }
        }
        let files = [framed(events)];
        let found = read(&files, Kind::Scalar).0.numbers;
        let alive = Vec::from_iter(alive.iter().map(|point| point.2));
        // A clock that goes back may leave more.
        assert!(alive.iter().all(|value| found.contains(value)), "{round}");
        assert!(clock_jumps || found == alive, "{round}");
        let (copied, superseded) = read(&[rewritten(&files, 1)], Kind::Scalar);
        assert_eq!((copied.numbers, superseded), (found, 0), "{round}");
    }
}

#[test]
fn a_copy_of_merged_workers_can_still_be_resumed() {
    let copy = rewritten(&[writer(10.0, 0..4), writer(13.5, [0])], 1);
    assert_eq!(steps(std::slice::from_ref(&copy)), (vec![0, 1, 2, 3, 0], 0));
    assert_eq!(steps(&[copy, writer(20.0, [2])]), (vec![0, 1, 0, 2], 2));
}

#[test]
fn thinning_keeps_the_last_point_that_survives() {
    let purge = framed([header(50.0), marker(8, 50.0)]);
    let copy = rewritten(&[writer(10.0, 0..20), purge], 3);
    assert_eq!(steps(&[copy]), (vec![0, 3, 6, 7], 0));
}

#[test]
fn the_audit_tells_a_restart_from_steps_that_start_again() {
    for (logged, problem, count) in [
        (vec![0, 1, 2, 3, 2], Problem::StepGoesBack, 2),
        (vec![0, 1, 2, 3, 0], Problem::StepsStartAgain, 4),
        (vec![0, 1, 1], Problem::StepRepeats, 1),
    ] {
        let (files, mut audit) = ([writer(10.0, logged)], Audit::default());
        feed(&files, 64, &mut audit);
        while audit.end_pass().unwrap() {
            feed(&files, 64, &mut audit);
        }
        assert_eq!(Vec::from_iter(audit.problems()), [(problem, "x", count)]);
    }
}

#[test]
fn a_run_with_no_superseded_point_takes_one_pass() {
    let resumed = framed([header(20.0), marker(4, 20.0), scalar(4, 21.0, 0.0)]);
    let mut overview = Overview::default();
    feed(&[writer(10.0, 0..4), resumed], 64, &mut overview);
    assert!(!overview.end_pass().unwrap());
}

#[test]
fn what_the_writer_encodes_comes_back() {
    let record = HistogramProto {
        min: 0.5,
        max: 2.0,
        num: 3.0,
        bucket_limit: vec![1.0, 2.0],
        bucket: vec![1.0, 2.0],
        ..HistogramProto::default()
    };
    let values = [
        Value::tensor_scalar("double".into(), 0.1, true),
        Value::tensor_scalar("single".into(), 0.5, false),
        Value::text("text".into(), "héllo").unwrap(),
        Value::histogram("histogram".into(), record).unwrap(),
    ];
    let files = [framed(
        values.map(|value| Event::of_value(value, 0, 1.0).unwrap()),
    )];
    assert_eq!(read(&files, Kind::Scalar).0.numbers, [0.1, 0.5]);
    assert_eq!(
        read(&files, Kind::Text).0.points,
        [Point::Text("héllo".into())]
    );
    let [Point::Histogram(histogram)] = &read(&files, Kind::Histogram).0.points[..] else {
        panic!("not one histogram");
    };
    assert_eq!(histogram.edges(), [0.5, 1.0, 2.0]);
    assert_eq!(Vec::from_iter(histogram.counts()), [1, 2]);
}

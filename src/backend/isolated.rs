//! A back end in a worker process, which is replaced whenever it dies, hangs or leaks.

use super::gpu_choice::VirtualGpu;
use super::growth::Growth;
use super::process::{Origin, Template};
use super::wire::{Reply, Request};
use super::worker::{LONGEST_BUSY, Silence, Worker};
use super::{Absent, Backend, Description, GpuChoice, Inside, Kind, LONGEST_BATCH, Outcome, PythonSource, Speed};
use crate::call::Call;
use crate::case::Shape;
use crate::dice::Dice;
use crate::generate;
use crate::interrupt::Interrupted;
use crate::options::keywords;
use anyhow::{Context, Result, anyhow, bail};
use itertools::Itertools;
use signal_hook::consts::SIGKILL;
use signal_hook::low_level::signal_name;
use std::borrow::Cow;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

/// For a worker's first call, in which a library may load and compile much.
const FIRST_CALL: Duration = Duration::from_secs(60);
const MOST_TIMEOUTS_FOR_LOOPS: usize = 8;
/// A call may take this many times as long as was foreseen.
const MARGIN: u32 = 10;
const OUT_OF_TURN: &str = "its worker answered out of turn";
const LONGEST_NAP: Duration = Duration::from_millis(3);

/// How to get a worker.
pub(super) struct Launcher {
    pub spawn: Box<dyn FnMut() -> Result<Worker> + Send>,
    /// The quicker way, once a worker has left one.
    pub template: Option<Template>,
    /// For a worker that asks.
    pub gpu: GpuChoice,
    /// For a worker to load, leaving out the time that it says it is compiling.
    pub patience: Duration,
}

pub(super) struct Isolated {
    launch: Launcher,
    worker: Option<Worker>,
    description: Description,
    timeout: Duration,
    is_kernel_file: bool,
    inside: Inside,
    /// The plainest case, run first in each worker so that start-up is not timed.
    /// `None` once it has itself killed a worker.
    warm_up: Option<Call>,
    warm: bool,
    has_hung: bool,
    /// A call has been slow once and quick when repeated, as if it compiled something.
    has_slow_first_calls: bool,
    growth: Growth,
    /// The time that a call took in the last batch.
    pace: Duration,
    speed: Speed,
}

/// How a worker took one call.
enum Answer {
    /// It came within the timeout.
    InTime(Outcome),
    /// It came only in the time of grace.
    Late(Outcome),
    /// The worker died, perhaps because the system killed it for memory.
    Died { outcome: Outcome, killed: bool },
}

/// How long a call is waited for.
#[derive(Clone, Copy)]
enum Wait {
    ForStartUp,
    WithGrace,
    Strictly,
}

fn ending(status: Option<ExitStatus>) -> String {
    match (status.and_then(|status| status.signal()), status.and_then(|status| status.code())) {
        (Some(signal), _) => format!("was killed by {}", signal_name(signal).unwrap_or("a signal")),
        (None, Some(code)) => format!("exited with status {code}"),
        (None, None) => "stopped answering".to_string(),
    }
}

fn greet(launch: &mut Launcher) -> Result<(Worker, Description)> {
    let forked = launch.template.as_ref().and_then(|template| Worker::start(Origin::Template(template)).ok());
    let mut worker = forked.map_or_else(&mut launch.spawn, Ok)?;
    let mut reply = worker.receive(launch.patience);
    while let Ok((question @ (Reply::WhichGpu | Reply::WhichKeywords | Reply::CanCopy), _)) = reply {
        let answered = match question {
            Reply::CanCopy => worker.accept_template().map(|template| launch.template = Some(template)),
            Reply::WhichKeywords => worker.send(&Request::Keywords(keywords().collect()), &[]),
            _ => worker.send(&Request::Gpu(launch.gpu.resolve()?.map(VirtualGpu::new).transpose()?), &[]),
        };
        reply = answered.and_then(|()| worker.receive(launch.patience));
    }
    let description = match reply {
        Ok((Reply::Ready(description), _)) => description,
        Ok((Reply::Declared { routes, device, versions, has_default_scale, notes }, _)) => {
            let parse =
                |(name, options)| serde_path_to_error::deserialize(options).map(|declaration| (name, declaration));
            let declarations: Vec<_> =
                routes.into_iter().map(parse).try_collect().context("bad option in its decorator")?;
            Description { versions, has_default_scale, notes, ..Description::new(&declarations, device)? }
        }
        Ok((Reply::Failed(reason), _)) => bail!(reason),
        Ok((Reply::Absent(reason), _)) => bail!(Absent(reason)),
        Ok(_) => bail!("its worker did not introduce itself"),
        Err(Silence::Interrupted) => return Err(Interrupted.into()),
        Err(Silence::TimedOut) => bail!(
            "it hangs while loading: it has not started within {}. If it is only slow, raise --start-timeout",
            humantime::format_duration(launch.patience)
        ),
        Err(Silence::Died(status)) => {
            bail!(format!("its worker {} while starting\n{}", ending(status), worker.last_words()).trim().to_string())
        }
    };
    Ok((worker, description))
}

impl Isolated {
    pub fn start(mut launch: Launcher, timeout: Duration, is_kernel_file: bool) -> Result<Isolated> {
        let (worker, description) = greet(&mut launch)?;
        description.routes.iter().try_for_each(|route| generate::check_sizes(route).map(drop))?;
        let first = &description.routes[0];
        let warm_up = Some(Call::new(&generate::from_bytes(&mut Dice::new(&[]), first), &first.limits, 0));
        let mut isolated = Isolated {
            launch,
            worker: Some(worker),
            description,
            timeout,
            is_kernel_file,
            inside: Inside::default(),
            warm_up,
            warm: false,
            has_hung: false,
            has_slow_first_calls: false,
            growth: Growth::default(),
            pace: Duration::ZERO,
            speed: Speed::default(),
        };
        isolated.warm()?;
        // That was part of its start.
        isolated.inside.explored.compile_seconds = 0.0;
        if !is_kernel_file {
            // After the first call, in which a function may import more.
            isolated.description.code = match isolated.ask(&Request::Code)? {
                Reply::Code(code) => code,
                _ => bail!(OUT_OF_TURN),
            };
        }
        Ok(isolated)
    }

    fn worker(&mut self) -> Result<&mut Worker> {
        let worker = match self.worker.take() {
            Some(worker) => worker,
            None => {
                (self.warm, self.growth) = (false, Growth::default());
                greet(&mut self.launch).context("its worker could not be restarted")?.0
            }
        };
        Ok(self.worker.insert(worker))
    }

    fn ask(&mut self, request: &Request) -> Result<Reply> {
        let worker = self.worker()?;
        match worker.send(request, &[]).and_then(|()| worker.receive(FIRST_CALL)) {
            Ok((Reply::Failed(reason), _)) => Err(anyhow!(reason)),
            Ok((reply, _)) => Ok(reply),
            Err(Silence::Interrupted) => Err(Interrupted.into()),
            Err(_) => Err(anyhow!("its worker did not answer")),
        }
    }

    fn warm(&mut self) -> Result<()> {
        self.worker()?;
        if let Some(call) = self.warm_up.take_if(|_| !self.warm) {
            self.exchange(&call, Wait::ForStartUp)?;
            self.warm_up = self.worker.is_some().then_some(call);
        }
        self.worker().map(|_| ())
    }

    /// The time that a call may take, and the grace after that.
    fn allowance(&self, call: &Call, wait: Wait) -> (Duration, Duration) {
        // The timeout is meant for cases of the size that is drawn. A real model's shape may be far larger.
        let work = call.shape.work().max((call.shape.batch * call.shape.q_heads) << 16) * call.results.len();
        // Plain code may loop over heads, rows or keys in Python.
        let Shape { batch, q_heads, q_len, kv_len, .. } = call.shape;
        let loops =
            (batch * q_heads / 128).max(batch * q_heads * q_len.max(kv_len) / 8192).min(MOST_TIMEOUTS_FOR_LOOPS);
        let patience = self.timeout.saturating_mul((work >> 30).max(loops).max(1) as u32);
        let patience = patience.max(MARGIN * self.speed.foreseen(call.shape)).min(patience.max(LONGEST_BUSY));
        match wait {
            // The virtual GPU counts instructions to tell a hang. A Python worker says when it is waiting for that.
            _ if self.is_kernel_file && self.description.device.is_virtual() => (LONGEST_BUSY, Duration::ZERO),
            Wait::ForStartUp => (self.timeout.max(FIRST_CALL), Duration::ZERO),
            // A compiler that the worker cannot see looks like a hang, so wait longer until one is proved.
            Wait::WithGrace if !self.has_hung || self.has_slow_first_calls => {
                let usual = self.timeout.saturating_mul(10).clamp(Duration::from_secs(10), Duration::from_secs(30));
                (patience, if self.warm { usual } else { FIRST_CALL })
            }
            Wait::WithGrace | Wait::Strictly => (patience, Duration::ZERO),
        }
    }

    fn send(&mut self, calls: &[&Call]) -> Result<Result<(), Silence>> {
        let inputs = calls.iter().flat_map(|call| call.inputs.values());
        let buffers: Vec<_> = inputs.map(|array| array.bytes.as_slice()).collect();
        let request = Request::Run {
            calls: calls.iter().map(|&call| Cow::Borrowed(call)).collect(),
            seconds: LONGEST_BATCH.as_secs_f64(),
        };
        Ok(self.worker()?.send(&request, &buffers))
    }

    fn exchange(&mut self, call: &Call, wait: Wait) -> Result<Answer> {
        let sent = self.send(&[call])?;
        self.answer(sent, call, wait)?.context(OUT_OF_TURN)
    }

    /// Waits for the answer to a call; `None` if the worker has ended the batch before it.
    /// A worker that cannot go on is dropped, with any calls that it still has.
    fn answer(&mut self, sent: Result<(), Silence>, call: &Call, wait: Wait) -> Result<Option<Answer>> {
        let (patience, grace) = self.allowance(call, wait);
        let worker = self.worker()?;
        let mut reply = sent.and_then(|()| worker.receive(patience));
        let late = matches!(reply, Err(Silence::TimedOut)) && !grace.is_zero();
        if late {
            reply = worker.receive(grace);
        }
        if let Ok((Reply::Overdue, _)) = reply {
            return Ok(None);
        }
        let mut inside = Inside::default();
        if let Ok((Reply::Inside(told), _)) = reply {
            (inside, reply) = (told, worker.receive(FIRST_CALL));
        }
        self.inside.update(inside);
        let worker = self.worker.take();
        let (outcome, spoiled) = match reply {
            Ok((Reply::Ran { mut outcome, spoiled, seconds, compiling }, buffers)) => {
                self.inside.explored.compile_seconds += compiling.unwrap_or(0.0);
                if let Outcome::Finished(returned) = &mut outcome {
                    returned.iter_mut().zip(buffers).for_each(|(tensor, bytes)| tensor.bytes = bytes);
                    // A first call loads much. The virtual GPU has sizes of its own, and counts instructions.
                    let is_telling = self.warm && compiling == Some(0.0) && !self.description.device.is_virtual();
                    seconds.filter(|_| is_telling).into_iter().for_each(|seconds| self.speed.note(call.shape, seconds));
                }
                (outcome, spoiled)
            }
            Ok((Reply::Modified { input, byte }, _)) => (modified(call, input, byte), false),
            Ok((Reply::Failed(reason), _)) => bail!(reason),
            Ok(_) => bail!(OUT_OF_TURN),
            Err(Silence::Interrupted) => return Err(Interrupted.into()),
            Err(Silence::TimedOut) => {
                self.has_hung = true;
                let message = format!("no answer within {}", humantime::format_duration(self.timeout));
                (Outcome::faulted(Kind::Hang, message), true)
            }
            Err(Silence::Died(status)) => return Ok(Some(death(status, worker))),
        };
        (self.warm, self.worker) = (true, worker.filter(|_| !spoiled));
        Ok(Some(if late && !spoiled { Answer::Late(outcome) } else { Answer::InTime(outcome) }))
    }

    /// Tries a call again where its first answer does not yet show a fault.
    fn settle(&mut self, call: &Call, mut answer: Answer) -> Result<Outcome> {
        if let Answer::Late(_) = answer {
            self.warm()?;
            answer = self.exchange(call, Wait::Strictly)?;
            self.has_slow_first_calls |= matches!(answer, Answer::InTime(Outcome::Finished(_)));
        }
        // The system kills for memory that earlier cases leaked. It counts only if a fresh worker dies too.
        if let Answer::Died { killed: true, .. } = answer {
            self.worker = None;
            self.warm()?;
            answer = self.exchange(call, Wait::WithGrace)?;
        }
        let (Answer::InTime(outcome) | Answer::Late(outcome) | Answer::Died { outcome, .. }) = answer;
        Ok(outcome)
    }

    fn replace_if_leaking(&mut self) {
        if self.worker.as_ref().is_some_and(|worker| self.growth.is_a_leak(|| worker.memory())) {
            self.worker = None;
        }
    }
}

fn death(status: Option<ExitStatus>, worker: Option<Worker>) -> Answer {
    let last_words = worker.map(|worker| worker.last_words()).unwrap_or_default();
    let outcome = Outcome::faulted(Kind::Crash, format!("its process {}\n{last_words}", ending(status)).trim());
    Answer::Died { outcome, killed: status.and_then(|status| status.signal()) == Some(SIGKILL) }
}

/// Tells a write to an input from a write beside it.
pub(super) fn modified(call: &Call, input: usize, byte: i64) -> Outcome {
    let Some((name, array)) = call.inputs.iter().nth(input) else {
        return Outcome::faulted(Kind::OutOfBounds, "it wrote outside its buffers");
    };
    if usize::try_from(byte).is_ok_and(|byte| array.covers(byte)) {
        Outcome::faulted(Kind::InputModified, format!("it changed its input {name}"))
    } else {
        Outcome::faulted(Kind::OutOfBounds, format!("it wrote to memory beside {name}"))
    }
}

impl Backend for Isolated {
    fn description(&self) -> &Description {
        &self.description
    }

    fn run(&mut self, call: &Call) -> Result<Outcome> {
        self.replace_if_leaking();
        self.warm()?;
        let answer = self.exchange(call, Wait::WithGrace)?;
        self.settle(call, answer)
    }

    fn run_some(&mut self, calls: &[&Call], outcomes: &mut Vec<Outcome>) -> Result<()> {
        self.replace_if_leaking();
        self.warm()?;
        let (start, mut sent, mut answers) = (Instant::now(), Some(self.send(calls)?), Vec::new());
        while let (Some(call), Some(worker)) = (calls.get(answers.len()), &self.worker) {
            // A worker that must wake us for each answer loses more time than a small case takes.
            let half_of_the_rest = self.pace * ((calls.len() - answers.len() - 1) / 2) as u32;
            if !worker.has_spoken() {
                std::thread::sleep(half_of_the_rest.min(LONGEST_NAP));
            }
            match self.answer(sent.take().unwrap_or(Ok(())), call, Wait::WithGrace).transpose() {
                Some(answer) => answers.push(answer),
                None => break,
            }
        }
        self.pace = start.elapsed() / answers.len().max(1) as u32;
        for (call, answer) in calls.iter().zip(answers) {
            outcomes.push(self.settle(call, answer?)?);
        }
        Ok(())
    }

    fn forget(&mut self) -> bool {
        // A kernel file gets fresh buffers on every call, and the calling process cannot be replaced.
        self.worker.take_if(|worker| !self.is_kernel_file && worker.is_ours()).is_some()
    }

    fn speed(&self) -> Speed {
        self.speed
    }

    fn inside(&mut self) -> Option<&mut Inside> {
        Some(&mut self.inside)
    }

    fn source(&mut self, route: usize) -> Result<PythonSource> {
        match self.ask(&Request::Source(route))? {
            Reply::Source(source) => Ok(source),
            _ => bail!(OUT_OF_TURN),
        }
    }
}

//! The conversation with one worker: its socket, its log, and how long it is waited for.

use super::process::{Origin, Process, Template};
use super::wire;
use super::wire::{Reply, Request};
use crate::interrupt;
use anyhow::{Context, Result};
use std::io::{self, BufReader, IoSlice, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

/// How often a wait looks at the clock and at Ctrl-C.
const TICK: Duration = Duration::from_millis(50);
pub(super) const LONGEST_BUSY: Duration = Duration::from_secs(1800);
/// With this much room in the socket, a batch of calls crosses it without either side waiting.
const BATCH_ROOM: usize = 4 << 20;
const LOG_LIMIT: u64 = 1 << 20;

pub(super) struct Worker {
    link: BufReader<Link>,
    /// It was last sent several calls at once.
    has_batch: bool,
}

pub(super) enum Silence {
    /// Nothing came in time. The worker is still there, and may yet answer.
    TimedOut,
    Interrupted,
    /// With its exit status, unless it is not our child.
    Died(Option<ExitStatus>),
}

/// A socket whose reads and writes give up at a deadline, on Ctrl-C, or when the worker has died.
struct Link {
    stream: UnixStream,
    deadline: Instant,
    process: Option<Process>,
}

impl Link {
    fn patiently(&mut self, mut attempt: impl FnMut(&mut UnixStream) -> io::Result<usize>) -> io::Result<usize> {
        loop {
            match attempt(&mut self.stream) {
                Err(error) if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => {}
                result => return result,
            }
            if let Some(process) = &mut self.process {
                // A process that the worker forked may hold the socket open.
                if process.status()?.is_some() {
                    return attempt(&mut self.stream).or(Err(io::ErrorKind::UnexpectedEof.into()));
                }
                if process.log.metadata()?.len() > LOG_LIMIT {
                    process.log.set_len(0)?;
                }
            }
            if interrupt::requested() || Instant::now() >= self.deadline {
                return Err(io::ErrorKind::TimedOut.into());
            }
        }
    }
}

impl Read for Link {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.patiently(|stream| stream.read(buffer))
    }
}

impl Write for Link {
    fn write(&mut self, buffer: &[u8]) -> io::Result<usize> {
        self.patiently(|stream| stream.write(buffer))
    }

    fn write_vectored(&mut self, buffers: &[IoSlice]) -> io::Result<usize> {
        self.patiently(|stream| stream.write_vectored(buffers))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Worker {
    pub fn start(origin: Origin) -> Result<Worker> {
        let (ours, theirs) = UnixStream::pair()?;
        for end in [&ours, &theirs] {
            // The system may allow less, which costs only speed.
            let _ = rustix::net::sockopt::set_socket_send_buffer_size(end, BATCH_ROOM);
        }
        Worker::over(ours, Some(Process::start(origin, theirs)?))
    }

    /// Answers [`Reply::CanCopy`].
    pub fn accept_template(&mut self) -> Result<Template, Silence> {
        Template::accept(&self.link.get_ref().stream).map_err(|error| self.silence(&error))
    }

    /// The process that started us, which waits at the other end of our standard input.
    pub fn caller() -> Result<Worker> {
        let stream = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
        Worker::over(stream, None).context("this back end exists only under Python's `attnfuzz.fuzz`")
    }

    fn over(stream: UnixStream, process: Option<Process>) -> Result<Worker> {
        stream.set_read_timeout(Some(TICK))?;
        stream.set_write_timeout(Some(TICK))?;
        let link = BufReader::with_capacity(32 * 1024, Link { stream, deadline: Instant::now(), process });
        Ok(Worker { link, has_batch: false })
    }

    pub fn send(&mut self, request: &Request, buffers: &[&[u8]]) -> Result<(), Silence> {
        self.has_batch = matches!(request, Request::Run { calls, .. } if calls.len() > 1);
        let link = self.link.get_mut();
        if let Some(process) = &link.process {
            // The log is for explaining a crash, so it need hold only these calls' output.
            if process.log.metadata().is_ok_and(|log| log.len() > 0) {
                let _ = process.log.set_len(0);
            }
        }
        link.deadline = Instant::now() + LONGEST_BUSY;
        wire::send(link, request, buffers).map_err(|error| self.silence(&error))
    }

    pub fn receive(&mut self, patience: Duration) -> Result<(Reply, Vec<Vec<u8>>), Silence> {
        let start = Instant::now();
        loop {
            self.link.get_mut().deadline = Instant::now() + patience;
            if let Err(error) = io::BufRead::fill_buf(&mut self.link) {
                return Err(self.silence(&error));
            }
            // A message that has begun is read to its end, or the next read would start inside it.
            self.link.get_mut().deadline = Instant::now() + patience.max(Duration::from_secs(60));
            match wire::receive(&mut self.link) {
                Ok((Reply::Busy, _)) if start.elapsed() < LONGEST_BUSY => {}
                Ok((Reply::Busy, _)) => return Err(Silence::TimedOut),
                Ok(reply) => return Ok(reply),
                Err(error) => return Err(self.silence(&error)),
            }
        }
    }

    fn silence(&mut self, error: &io::Error) -> Silence {
        if interrupt::requested() {
            return Silence::Interrupted;
        }
        if error.kind() == io::ErrorKind::TimedOut {
            return Silence::TimedOut;
        }
        let Some(process) = &mut self.link.get_mut().process else { return Silence::Died(None) };
        // The socket closes a moment before the exit status is there to read.
        let mut naps = std::iter::repeat_with(|| std::thread::sleep(Duration::from_millis(1))).take(2000);
        let status = naps.find_map(|()| process.status().ok()?);
        Silence::Died(status)
    }

    /// Whether a reply, or part of one, is there to be read.
    pub fn has_spoken(&self) -> bool {
        !self.link.buffer().is_empty() || rustix::io::ioctl_fionread(&self.link.get_ref().stream) != Ok(0)
    }

    pub fn is_ours(&self) -> bool {
        self.link.get_ref().process.is_some()
    }

    /// The end of what the worker printed during the last calls.
    pub fn last_words(&self) -> String {
        let Some(process) = &self.link.get_ref().process else { return String::new() };
        let mut bytes = vec![0; 4096];
        let start = process.log.metadata().map_or(0, |log| log.len().saturating_sub(bytes.len() as u64));
        let read = process.log.read_at(&mut bytes, start).unwrap_or(0);
        let words = String::from_utf8_lossy(&bytes[..read]).trim().to_string();
        let is_of_batch = self.has_batch && !words.is_empty();
        if is_of_batch { format!("In this call or those just before, it printed:\n{words}") } else { words }
    }

    /// Resident memory in bytes, where the system tells.
    pub fn memory(&self) -> Option<usize> {
        let pid = self.link.get_ref().process.as_ref()?.id();
        let pages: usize =
            std::fs::read_to_string(format!("/proc/{pid}/statm")).ok()?.split(' ').nth(1)?.parse().ok()?;
        Some(pages * rustix::param::page_size())
    }
}

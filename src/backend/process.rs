//! A worker's process, which ends with us. It is spawned, or forked from a template that has loaded the back end.

use anyhow::{Context, Result};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use rustix::process::{Pid, Signal};
use std::fs::File;
use std::io::{self, IoSlice, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::Duration;

const TEMPLATES_PATIENCE: Duration = Duration::from_secs(10);

pub(super) struct Process {
    body: Body,
    /// It is held for what it does when dropped.
    _guard: Guard,
    pub log: File,
}

enum Body {
    Spawned(Child),
    /// Its parent, the template, tells us its exit status.
    Forked {
        pid: Pid,
        template: Template,
        status: Option<ExitStatus>,
    },
}

/// Kills its process group when its input closes. That happens even if we are killed outright, and reaches what the
/// worker has spawned.
struct Guard(Child);

/// Our end of the socket to a template, which `python/attnfuzz/template.py` runs. It has one worker at a time.
pub(super) struct Template(UnixStream);

pub(super) enum Origin<'a> {
    Command(Command),
    Template(&'a Template),
}

fn send_with_files(stream: &UnixStream, bytes: &[u8], files: &[BorrowedFd]) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut attached = SendAncillaryBuffer::new(&mut space);
    attached.push(SendAncillaryMessage::ScmRights(files));
    rustix::net::sendmsg(stream, &[IoSlice::new(bytes)], &mut attached, SendFlags::NOSIGNAL)?;
    Ok(())
}

impl Template {
    /// For a worker that has offered to leave one. If that turns out to be unsafe, the template gives no workers.
    pub fn accept(worker: &UnixStream) -> io::Result<Template> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_read_timeout(Some(TEMPLATES_PATIENCE))?;
        send_with_files(worker, &[0], &[theirs.as_fd()])?;
        Ok(Template(ours))
    }

    fn number(&self) -> io::Result<i32> {
        let mut bytes = [0; 4];
        (&self.0).read_exact(&mut bytes).map(|()| i32::from_le_bytes(bytes))
    }

    fn fork(&self, group: i32, files: [BorrowedFd; 2]) -> Result<Body> {
        send_with_files(&self.0, &group.to_le_bytes(), &files)?;
        let pid = Pid::from_raw(self.number()?.max(0)).context("the template gave no process")?;
        Ok(Body::Forked { pid, template: Template(self.0.try_clone()?), status: None })
    }
}

impl Guard {
    fn start() -> Result<Guard> {
        let mut guard = Command::new("/bin/sh");
        guard.args(["-c", "read line; kill -s KILL 0"]);
        guard.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        Ok(Guard(guard.process_group(0).spawn().context("cannot start /bin/sh")?))
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        // Waiting closes its input. An error means that it has gone already.
        let _ = self.0.wait();
    }
}

impl Process {
    /// The worker gets `socket`, and its output goes to the log.
    pub fn start(origin: Origin, socket: UnixStream) -> Result<Process> {
        let guard = Guard::start()?;
        let group = guard.0.id() as i32;
        let log = tempfile::tempfile().context("cannot make a temporary file for a worker's output")?;
        rustix::fs::fcntl_setfl(&log, rustix::fs::OFlags::APPEND)?;
        let body = match origin {
            Origin::Template(template) => template.fork(group, [socket.as_fd(), log.as_fd()])?,
            Origin::Command(mut command) => {
                command.stdin(OwnedFd::from(socket)).stdout(log.try_clone()?).stderr(log.try_clone()?);
                let child = command.process_group(group).spawn();
                Body::Spawned(child.with_context(|| format!("cannot run `{}`", command.get_program().display()))?)
            }
        };
        Ok(Process { body, _guard: guard, log })
    }

    pub fn id(&self) -> i32 {
        match &self.body {
            Body::Spawned(child) => child.id() as i32,
            Body::Forked { pid, .. } => pid.as_raw_pid(),
        }
    }

    /// `None` while it runs.
    pub fn status(&mut self) -> io::Result<Option<ExitStatus>> {
        match &mut self.body {
            Body::Spawned(child) => child.try_wait(),
            Body::Forked { template, status, .. } => {
                if status.is_none() && rustix::io::ioctl_fionread(&template.0)? > 0 {
                    *status = Some(ExitStatus::from_raw(template.number()?));
                }
                Ok(*status)
            }
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Errors here mean that the process has gone already.
        let has_ended = matches!(self.status(), Ok(Some(_)));
        match &mut self.body {
            _ if has_ended => {}
            Body::Spawned(child) => drop(child.kill().and_then(|()| child.wait())),
            Body::Forked { pid, template, .. } => {
                let _ = rustix::process::kill_process(*pid, Signal::KILL);
                // A status that came later would be taken for the next worker's number.
                if template.number().is_err() {
                    let _ = template.0.shutdown(std::net::Shutdown::Both);
                }
            }
        }
    }
}

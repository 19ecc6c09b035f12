//! The worker's side of the wire, for back ends written in Rust.

use super::wire::{Reply, Request};
use super::{Backend, Inside, Outcome, wire};
use crate::call::Call;
use anyhow::Result;
use std::io::BufReader;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::Instant;

/// Answers requests on standard input until the command hangs up.
pub fn serve(started: Result<Box<dyn Backend>>) -> Result<()> {
    let mut stream = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned()?);
    let mut backend = match started {
        Ok(backend) => backend,
        Err(error) => return Ok(wire::send(&mut stream, &failed(error), &[])?),
    };
    wire::send(&mut stream, &Reply::Ready(backend.description().clone()), &[])?;
    let mut requests = BufReader::new(stream.try_clone()?);
    while let Ok((request, buffers)) = wire::receive(&mut requests) {
        match request {
            Request::Source(i) => wire::send(&mut stream, &backend.source(i).map_or_else(failed, Reply::Source), &[])?,
            Request::Gpu(_) | Request::Keywords(_) | Request::Code => {}
            Request::Run { calls, seconds } => {
                let (start, mut buffers) = (Instant::now(), buffers.into_iter());
                for (index, mut call) in calls.into_iter().map(std::borrow::Cow::into_owned).enumerate() {
                    if index > 0 && start.elapsed().as_secs_f64() > seconds {
                        wire::send(&mut stream, &Reply::Overdue, &[])?;
                        break;
                    }
                    call.inputs.values_mut().zip(&mut buffers).for_each(|(array, bytes)| array.bytes = bytes);
                    answer(&mut stream, backend.as_mut(), &call)?;
                }
            }
        }
    }
    Ok(())
}

fn failed(error: anyhow::Error) -> Reply {
    Reply::Failed(format!("{error:#}"))
}

fn answer(stream: &mut UnixStream, backend: &mut dyn Backend, call: &Call) -> std::io::Result<()> {
    let (outcome, spoiled) = (backend.run(call), backend.is_spoiled());
    if let Some(inside) = backend.inside().map(std::mem::take).filter(|inside| *inside != Inside::default()) {
        wire::send(stream, &Reply::Inside(inside), &[])?;
    }
    let mut results = Vec::new();
    let reply = outcome.map_or_else(failed, |mut outcome| {
        if let Outcome::Finished(returned) = &mut outcome {
            results.extend(returned.iter_mut().map(|tensor| std::mem::take(&mut tensor.bytes)));
        }
        Reply::Ran { spoiled, outcome, seconds: None, compiling: None }
    });
    wire::send(stream, &reply, &results.iter().map(Vec::as_slice).collect::<Vec<_>>())
}

//! The worker's side of the wire, for back ends written in Rust.

use super::wire::{self, Reply, Request};
use super::{Backend, Outcome};
use anyhow::Result;
use std::io::BufReader;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

/// Answers requests on standard input until the command hangs up.
pub fn serve(started: Result<Box<dyn Backend>>) -> Result<()> {
    let mut stream = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned()?);
    let mut backend = match started {
        Ok(backend) => backend,
        Err(error) => return Ok(wire::send(&mut stream, &Reply::Failed(format!("{error:#}")), &[])?),
    };
    wire::send(&mut stream, &Reply::Ready(backend.description().clone()), &[])?;
    let mut requests = BufReader::new(stream.try_clone()?);
    while let Ok((request, buffers)) = wire::receive(&mut requests) {
        let mut results = Vec::new();
        let reply = match request {
            Request::Source(route) => backend.source(route).map(Reply::Source),
            Request::Run(call) => {
                let mut call = call.into_owned();
                call.inputs.values_mut().zip(buffers).for_each(|(array, bytes)| array.bytes = bytes);
                backend.run(&call).map(|mut outcome| {
                    if let Outcome::Finished(returned) = &mut outcome {
                        results.extend(returned.iter_mut().map(|tensor| std::mem::take(&mut tensor.bytes)));
                    }
                    // A CUDA error stays with its process.
                    Reply::Ran {
                        spoiled: matches!(
                            outcome,
                            Outcome::Faulted { kind: super::Kind::Error | super::Kind::OutOfBounds, .. }
                        ),
                        outcome,
                    }
                })
            }
        };
        let reply = reply.unwrap_or_else(|error| Reply::Failed(format!("{error:#}")));
        wire::send(&mut stream, &reply, &results.iter().map(Vec::as_slice).collect::<Vec<_>>())?;
    }
    Ok(())
}

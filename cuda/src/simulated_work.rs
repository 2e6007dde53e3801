//! The ways in which real programs give a GPU work and wait for it. They work only on the simulator,
//! where a kernel needs no code, and takes a microsecond for each block of its grid.

use std::{thread, time::Duration};

use crate::{
    context::{Block, Context},
    error::{Error, NOT_READY},
    library::Handle,
};

const POLL_INTERVAL: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, serde::Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum SimulatedWork {
    /// One kernel, and a wait for it.
    Kernel,
    /// One kernel, whose result is then copied to the host.
    Copy,
    /// One kernel, about which the program asks until it has ended.
    Polled,
    /// One kernel, for which nobody waits.
    Unwaited,
    Graph,
    Video,
}

impl Context {
    fn launch_kernel(&self, microseconds: u32, stream: Handle) -> Result<(), Error> {
        self.library
            .cuLaunchKernel(0, microseconds, 1, 1, 1, 1, 1, 0, stream, 0, 0)
    }

    /// Returns a function that keeps the GPU busy for `duration` each time that it is called.
    pub fn prepare_work(
        &self,
        work: SimulatedWork,
        block: Block,
        duration: Duration,
    ) -> Result<impl Fn() -> Result<(), Error>, Error> {
        let library = &self.library;
        let microseconds = u32::try_from(duration.as_micros())
            .unwrap_or(u32::MAX)
            .max(1);
        let (mut stream, mut graph, mut executable) = (0, 0, 0);
        library.cuStreamCreate(&mut stream, 0)?;
        if matches!(work, SimulatedWork::Graph) {
            library.cuStreamBeginCapture_v2(stream, 0)?;
            self.launch_kernel(microseconds, stream)?;
            library.cuStreamEndCapture(stream, &mut graph)?;
            library.cuGraphInstantiateWithFlags(&mut executable, graph, 0)?;
        }
        Ok(move || {
            match work {
                SimulatedWork::Video => return library.simEncodeVideo(microseconds),
                SimulatedWork::Graph => library.cuGraphLaunch(executable, stream)?,
                _ => self.launch_kernel(microseconds, stream)?,
            }
            match work {
                SimulatedWork::Unwaited => Ok(()),
                SimulatedWork::Copy => library.cuMemcpyDtoH_v2(&mut 0, block.address, 1),
                SimulatedWork::Polled => self.poll(stream),
                _ => self.synchronize(),
            }
        })
    }

    fn poll(&self, stream: Handle) -> Result<(), Error> {
        loop {
            match self.library.cuStreamQuery(stream) {
                Err(error) if error.code() == Some(NOT_READY) => thread::sleep(POLL_INTERVAL),
                result => return result,
            }
        }
    }
}

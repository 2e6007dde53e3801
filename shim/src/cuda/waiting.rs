//! Asks the driver, and waits for its answer: for an allowance beyond the request, for memory that a
//! neighbour has taken, or to be measured.

use super::{
    api::OUT_OF_MEMORY,
    current::Current,
    environment,
    process::{GpuId, PROCESS, Process},
};
use crate::{libc, share::Question, wrap::Status};

const POLL_MILLISECONDS: u32 = 2;
/// How often a call that has found the card full is tried again while it waits.
const POLLS_PER_RETRY: u32 = 10;
/// Others can take the memory between an answer and the next attempt.
const MAX_QUESTIONS: usize = 3;
/// The threads of a process have one place for their questions, and overwrite each other's.
const MAX_QUESTIONS_FOR_BURST: usize = 100;

/// How long a question waits for a driver that is down, in seconds.
#[derive(Clone, Copy)]
enum Patience {
    Measurement = 1,
    Burst = 5,
    /// A late success is better than an error within the request.
    Request = 300,
}

/// Returns the question, which stands until it is dropped, once it is answered or `is_done`
/// says so. `wanted` is what the share would hold, or 0 to be measured.
fn ask(
    gpu: GpuId,
    wanted: u64,
    patience: Patience,
    mut is_done: impl FnMut() -> bool,
) -> Option<Question> {
    let seconds = patience as u32;
    let question = PROCESS.with(|process| process.gpu(gpu).ask_for(wanted, seconds))?;
    for poll in 1..=seconds * 1000 / POLL_MILLISECONDS {
        libc::usleep(POLL_MILLISECONDS * 1000);
        if question.is_answered() || (poll % POLLS_PER_RETRY == 0 && is_done()) {
            return Some(question);
        }
    }
    PROCESS.with(|process| process.gpu(gpu).give_up(&question, seconds));
    None
}

/// Returns whether the driver has measured this process.
pub fn for_measurement(gpu: GpuId) -> bool {
    ask(gpu, 0, Patience::Measurement, || false).is_some()
}

/// Runs `attempt`, and again whenever the driver has answered, for as long as the driver could
/// make a difference.
pub fn until_allowed(attempt: impl Fn(&mut Process) -> bool) -> bool {
    // The question stands until the charge is made, so that the driver leaves the room free.
    let mut asked: Option<(u64, Question)> = None;
    for _ in 0..MAX_QUESTIONS_FOR_BURST {
        let (fits, shortfall) =
            PROCESS.with(|process| (attempt(process), process.take_shortfall()));
        let (false, Some((gpu, total))) = (fits, shortfall) else {
            return fits;
        };
        let was_refused = asked
            .take()
            .is_some_and(|(earlier, question)| earlier == total && question.still_stands());
        if was_refused {
            return false;
        }
        match ask(gpu, total, Patience::Burst, || false) {
            Some(question) => asked = Some((total, question)),
            None => return false,
        }
    }
    false
}

/// For a call whose memory has been charged. Within the request, a full card is a neighbour's
/// doing, and the driver takes that memory back.
pub fn retry_if_card_is_full(gpu: GpuId, real: impl Fn() -> Status) -> Status {
    retry(real, || {
        Some((gpu, PROCESS.with(|process| process.gpu(gpu).used())))
    })
}

/// For a call that takes memory of which the shim knows nothing. It may need the whole request.
pub fn retry_with_whole_request(real: impl Fn() -> Status) -> Status {
    retry(real, || {
        let id = Current::get()?.gpu;
        PROCESS.with(|process| {
            let gpu = process.gpu(id);
            (gpu.used() < gpu.request()).then(|| (id, gpu.request()))
        })
    })
}

/// `need` gives the GPU, and what its shares would hold if the call succeeded.
fn retry(real: impl Fn() -> Status, need: impl Fn() -> Option<(GpuId, u64)>) -> Status {
    let mut status = real();
    for _ in 0..MAX_QUESTIONS {
        let Some((gpu, total)) = (status == OUT_OF_MEMORY).then(&need).flatten() else {
            break;
        };
        let (request, own) = PROCESS.with(|process| {
            let gpu = process.gpu(gpu);
            (gpu.request(), gpu.own_charge())
        });
        if total > request || environment::process_memory_limit().is_some_and(|limit| own > limit) {
            break;
        }
        let is_answered = ask(gpu, total, Patience::Request, || {
            status = real();
            status != OUT_OF_MEMORY
        });
        if is_answered.is_none() {
            break;
        }
        if status == OUT_OF_MEMORY {
            status = real();
        }
    }
    if let Some((gpu, total)) = (status == OUT_OF_MEMORY).then(&need).flatten() {
        PROCESS.with(|process| process.gpu(gpu).refused = Some(total));
    }
    status
}

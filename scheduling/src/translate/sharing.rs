//! This file chooses time-slicing for shares of several GPUs, because an MPS client can use only one.

use tranche_api::config::ClaimSharing;

use super::options::TimesliceClaims;
use crate::model::GpuRequest;

/// Sets `request.sharing`, and returns a warning if it has changed that.
pub(super) fn choose(
    request: &mut GpuRequest,
    policy: TimesliceClaims,
) -> Result<Option<String>, String> {
    let gpus = request.gpus;
    if !request.is_share() || gpus <= 1 {
        return Ok(None);
    }
    if policy == TimesliceClaims::Forbidden {
        return Err(format!(
            "it asks for a part of each of {gpus} GPUs, which MPS cannot serve, and \
             driver.config.allowTimesliceClaims forbids doing without; ask for a part of one GPU, \
             or for whole ones"
        ));
    }
    request.sharing = ClaimSharing::Timeslice;
    Ok(Some(format!(
        "it is time-sliced and its SMs are not capped, because it has a share of each of {gpus} GPUs"
    )))
}

#[cfg(test)]
mod tests {
    use ClaimSharing::{Auto, Timeslice};
    use TimesliceClaims::{Allowed, Forbidden};

    use super::*;
    use crate::model::Amount;

    fn choose_for(gpus: u32, policy: TimesliceClaims) -> Result<(ClaimSharing, bool), String> {
        let mut request = GpuRequest {
            gpus,
            ..GpuRequest::new(Amount::Fraction(1, 2), 0)
        };
        let warning = choose(&mut request, policy)?;
        Ok((request.sharing, warning.is_some()))
    }

    #[test]
    fn shares_of_two_gpus_are_time_sliced_with_a_warning_or_refused() {
        assert_eq!(choose_for(1, Forbidden), Ok((Auto, false)));
        assert_eq!(choose_for(2, Allowed), Ok((Timeslice, true)));
        let error = choose_for(2, Forbidden).unwrap_err();
        assert!(error.contains("allowTimesliceClaims"), "{error}");
    }
}

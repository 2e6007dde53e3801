//! This file searches one node for devices that satisfy all requests together. Like the scheduler,
//! it goes depth first and takes the first solution.

use std::{cell::Cell, sync::Arc};

use tranche_api::cluster::Cluster;

use super::matcher::{DeviceMatch, Matcher, RequestMatchers};
use crate::model::{Amounts, ClaimSpec, Constraint, ConsumedCapacity, Gpu, Node};

/// The API's limit on the devices in one claim's allocation.
const MAX_RESULTS_PER_CLAIM: usize = 32;

/// One device that would be allocated.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AllocationResult {
    /// The position of the request in `Allocator::needs`.
    pub request: usize,
    /// The position of the chosen subrequest among that request's matchers.
    pub matcher: usize,
    /// The position of the device in `Node::gpus`.
    pub gpu: usize,
    pub amounts: Amounts,
    /// What it takes away from other claims. For admin access, that is nothing.
    pub used: ConsumedCapacity,
}

/// Whether some claims can be allocated on a node.
#[derive(Clone, Debug, PartialEq)]
pub enum Fit {
    Yes(Vec<AllocationResult>),
    No,
    /// A selector fails. The scheduler then gives up on every node.
    Error {
        selector: String,
        message: Arc<str>,
    },
    /// A selector cannot be evaluated here, the search is too long, or another driver has a say.
    Unknown,
}

impl Fit {
    pub(super) fn selector_error(matcher: &Matcher, index: usize, message: Arc<str>) -> Self {
        Self::Error {
            selector: matcher.source(index).into(),
            message,
        }
    }
}

/// What counts as already taken of a device.
#[derive(Clone, Copy, PartialEq)]
pub enum Against {
    /// What the scheduler has allocated.
    Allocated,
    /// That, and what nominated pods are expected to be allocated.
    Expected,
}

/// An error ends the whole search with that outcome. It is boxed to keep the usual result small.
type SearchResult<T = bool> = Result<T, Box<Fit>>;

/// One subrequest of one request.
#[derive(Clone, Copy)]
struct Choice<'a> {
    request_index: usize,
    matcher_index: usize,
    claim_index: usize,
    matcher: &'a Matcher<'a>,
}

pub(super) struct Search<'a> {
    pub cluster: Cluster,
    pub specs: &'a [&'a ClaimSpec],
    /// The search is done when it has passed the last of these.
    pub requests: &'a [RequestMatchers<'a>],
    pub cel_cost_left: &'a Cell<u64>,
    pub node: &'a Node,
    /// The positions of the devices to try.
    pub order: &'a [usize],
    pub against: Against,
    /// The devices chosen so far.
    pub results: Vec<AllocationResult>,
    pub steps_left: u32,
}

impl Search<'_> {
    /// Allocates this request and all later ones. Returns whether that is possible.
    pub fn allocate_from(&mut self, request_index: usize) -> SearchResult {
        let Some(request) = self.requests.get(request_index) else {
            return Ok(true);
        };
        for (matcher_index, matcher) in request.matchers.iter().enumerate() {
            let choice = Choice {
                request_index,
                matcher_index,
                claim_index: request.claim,
                matcher,
            };
            let found = match matcher.sub_request.count {
                Some(count) => self.allocate_count(choice, count, 0)?,
                None => self.allocate_all(choice)?,
            };
            if found {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The order of a request's devices does not matter, so only the node's order is tried.
    fn allocate_count(&mut self, choice: Choice, count: usize, first_turn: usize) -> SearchResult {
        if count == 0 {
            return self.allocate_from(choice.request_index + 1);
        }
        if self.exceeds_result_limit(choice, count) {
            return Ok(false);
        }
        for (turn, &gpu_index) in self.order.iter().enumerate().skip(first_turn) {
            if self.is_taken(choice, gpu_index) {
                continue;
            }
            let Some(result) = self.match_device(choice, gpu_index)? else {
                continue;
            };
            if !self.has_room_beside_results(&result) || !self.is_allowed(choice, gpu_index) {
                continue;
            }
            self.results.push(result);
            let next_turn = if self.cluster.repeats_devices() {
                turn
            } else {
                turn + 1
            };
            if self.allocate_count(choice, count - 1, next_turn)? {
                return Ok(true);
            }
            self.results.pop();
        }
        Ok(false)
    }

    /// `allocationMode: All` takes every matching device. It fails if one of those cannot be had.
    fn allocate_all(&mut self, choice: Choice) -> SearchResult {
        let results_before = self.results.len();
        let mut is_possible = self.node.complete;
        for &gpu_index in self.node.order.iter() {
            let Some(result) = self.match_device(choice, gpu_index)? else {
                continue;
            };
            if self.cluster.mode_all_skips_full_devices()
                && !self.has_room(gpu_index, result.amounts)
            {
                continue;
            }
            self.count_step()?;
            let is_available = self.has_room_beside_results(&result)
                && !self.is_taken(choice, gpu_index)
                && self.is_allowed(choice, gpu_index)
                && !self.exceeds_result_limit(choice, 1);
            if is_available {
                self.results.push(result);
            } else {
                is_possible = false;
            }
        }
        let took_any = self.results.len() > results_before;
        if is_possible && took_any && self.allocate_from(choice.request_index + 1)? {
            return Ok(true);
        }
        self.results.truncate(results_before);
        Ok(false)
    }

    fn count_step(&mut self) -> SearchResult<()> {
        match self.steps_left.checked_sub(1) {
            Some(left) => self.steps_left = left,
            None => return Err(Box::new(Fit::Unknown)),
        }
        Ok(())
    }

    /// The result of allocating this device, if it matches the subrequest.
    #[inline]
    fn match_device(
        &mut self,
        choice: Choice,
        gpu_index: usize,
    ) -> SearchResult<Option<AllocationResult>> {
        self.count_step()?;
        let gpu = &self.node.gpus[gpu_index];
        let amounts = match choice.matcher.match_device(gpu, self.cel_cost_left) {
            DeviceMatch::Yes(amounts) => amounts,
            DeviceMatch::Rejected(_) | DeviceMatch::TooSmall => return Ok(None),
            DeviceMatch::Failed(index, message) => {
                return Err(Box::new(Fit::selector_error(
                    choice.matcher,
                    index,
                    message,
                )));
            }
            DeviceMatch::Unknown => return Err(Box::new(Fit::Unknown)),
        };
        let used = choice.matcher.consumed(gpu, amounts);
        Ok(Some(AllocationResult {
            request: choice.request_index,
            matcher: choice.matcher_index,
            gpu: gpu_index,
            amounts,
            used,
        }))
    }

    fn already_used<'g>(&self, gpu: &'g Gpu) -> &'g ConsumedCapacity {
        match self.against {
            Against::Allocated => &gpu.allocated,
            Against::Expected => &gpu.expected,
        }
    }

    fn results_on(&self, gpu_index: usize) -> impl Iterator<Item = &AllocationResult> {
        self.results
            .iter()
            .filter(move |result| result.gpu == gpu_index)
    }

    fn claim_index(&self, result: &AllocationResult) -> usize {
        self.requests[result.request].claim
    }

    /// Whether `amounts` fit beside what other pods take of the device.
    fn has_room(&self, gpu_index: usize, amounts: Amounts) -> bool {
        let gpu = &self.node.gpus[gpu_index];
        !gpu.model.shareable || (self.already_used(gpu).amounts + amounts).fits_in(gpu.model.total)
    }

    /// Whether the device has room beside what this search has already chosen on it.
    fn has_room_beside_results(&self, new: &AllocationResult) -> bool {
        let mut amounts = new.amounts;
        for result in self.results_on(new.gpu) {
            amounts = amounts + result.amounts;
        }
        self.has_room(new.gpu, amounts)
    }

    /// Whether the device is held as a whole. Admin access ignores what other claims hold.
    fn is_taken(&self, choice: Choice, gpu_index: usize) -> bool {
        let gpu = &self.node.gpus[gpu_index];
        let mut results = self.results_on(gpu_index);
        if choice.matcher.sub_request.admin {
            return !gpu.model.shareable
                && results.any(|result| self.claim_index(result) == choice.claim_index);
        }
        self.already_used(gpu).whole > 0 || (!gpu.model.shareable && results.next().is_some())
    }

    fn exceeds_result_limit(&self, choice: Choice, additional: usize) -> bool {
        let of_claim = self
            .results
            .iter()
            .filter(|result| self.claim_index(result) == choice.claim_index);
        of_claim.count().saturating_add(additional) > MAX_RESULTS_PER_CLAIM
    }

    /// Whether the device's taints and the claim's constraints allow the device.
    fn is_allowed(&self, choice: Choice, gpu_index: usize) -> bool {
        let gpu = &self.node.gpus[gpu_index];
        let constraints = &self.specs[choice.claim_index].constraints;
        choice.matcher.tolerates(gpu)
            && constraints
                .iter()
                .filter(|constraint| constraint.covers(&choice.matcher.sub_request.name))
                .all(|constraint| self.meets(constraint, choice.claim_index, gpu))
    }

    fn meets(&self, constraint: &Constraint, claim_index: usize, gpu: &Gpu) -> bool {
        let Some(value) = gpu.attribute(&constraint.attribute) else {
            return false;
        };
        for result in &self.results {
            let request = &self.requests[result.request];
            let sub_request = request.matchers[result.matcher].sub_request;
            if request.claim != claim_index || !constraint.covers(&sub_request.name) {
                continue;
            }
            let other_value = self.node.gpus[result.gpu].attribute(&constraint.attribute);
            let is_distinct = other_value != Some(value);
            // The scheduler takes unknown values for distinct, and our webhook then refuses it.
            let is_guess = is_distinct && value.is_unknown();
            if is_distinct != constraint.distinct || is_guess {
                return false;
            }
        }
        true
    }
}

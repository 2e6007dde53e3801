//! This file decides whether a device matches a subrequest, whatever is already allocated on it.

use std::{
    cell::{Cell, RefCell},
    sync::Arc,
};

use crate::{
    model::{Amounts, ConsumedCapacity, Gpu, SubRequest, Taint, untolerated_taint},
    selector::{Selector, SelectorResult},
    state::ClusterState,
};

/// How an empty device matches a subrequest. Positions refer to [`Matcher::selectors`].
#[derive(Clone, Debug, PartialEq)]
pub enum DeviceMatch {
    /// It matches, and the subrequest would consume this much.
    Yes(Amounts),
    /// The selector at this position is false.
    Rejected(usize),
    /// The selectors match, but the device does not have the requested capacity.
    TooSmall,
    /// The selector at this position fails with this message.
    Failed(usize, Arc<str>),
    /// A selector cannot be evaluated here.
    Unknown,
}

/// The matchers for the subrequests of one request, in the order of preference.
pub struct RequestMatchers<'a> {
    /// The position of the request's claim among the claims that are allocated together.
    pub claim: usize,
    pub matchers: Vec<Matcher<'a>>,
}

/// One subrequest, with its selectors compiled.
pub struct Matcher<'a> {
    pub sub_request: &'a SubRequest,
    /// The class's selectors, then the request's. `None` where compiling would have cost too much.
    pub selectors: Vec<Option<Arc<Selector>>>,
    /// How many of the selectors come from the class.
    pub class_selectors: usize,
    /// Whether two devices of one model can match differently.
    pub per_device: bool,
    /// A capacity that the subrequest names, and that no GPU has.
    pub unknown_capacity: Option<&'a String>,
    /// A cluster has few models, so a list is faster than a map.
    by_model: RefCell<Vec<ModelMatch>>,
}

struct ModelMatch {
    model_id: u64,
    result: DeviceMatch,
}

impl<'a> Matcher<'a> {
    pub fn new(
        state: &ClusterState,
        sub_request: &'a SubRequest,
        cel_cost_left: &Cell<u64>,
    ) -> Self {
        let class = state.classes().get(&sub_request.class);
        let class_sources = class.map_or(&[][..], |class| &class.selectors);
        let sources = class_sources.iter().chain(&sub_request.selectors);
        let selectors: Vec<_> = sources
            .map(|source| state.selectors().get(source, cel_cost_left))
            .collect();
        Self {
            sub_request,
            per_device: selectors
                .iter()
                .flatten()
                .any(|selector| selector.per_device),
            unknown_capacity: sub_request.unknown_capacities(state.cluster()).next(),
            selectors,
            class_selectors: class_sources.len(),
            by_model: RefCell::default(),
        }
    }

    #[inline]
    pub fn match_device(&self, gpu: &Gpu, cel_cost_left: &Cell<u64>) -> DeviceMatch {
        for cached in self.by_model.borrow().iter() {
            if cached.model_id == gpu.model.id {
                return cached.result.clone();
            }
        }
        self.evaluate_and_cache(gpu, cel_cost_left)
    }

    fn evaluate_and_cache(&self, gpu: &Gpu, cel_cost_left: &Cell<u64>) -> DeviceMatch {
        let result = self.evaluate(gpu, cel_cost_left);
        if !self.per_device {
            let entry = ModelMatch {
                model_id: gpu.model.id,
                result: result.clone(),
            };
            self.by_model.borrow_mut().push(entry);
        }
        result
    }

    fn evaluate(&self, gpu: &Gpu, cel_cost_left: &Cell<u64>) -> DeviceMatch {
        for (index, selector) in self.selectors.iter().enumerate() {
            let Some(selector) = selector else {
                return DeviceMatch::Unknown;
            };
            match selector.test(gpu, cel_cost_left) {
                SelectorResult::Yes => {}
                SelectorResult::No => return DeviceMatch::Rejected(index),
                SelectorResult::Error(message) => return DeviceMatch::Failed(index, message),
                SelectorResult::Unknown => return DeviceMatch::Unknown,
            }
        }
        if self.unknown_capacity.is_some() {
            return DeviceMatch::TooSmall;
        }
        match gpu.model.consume(&self.sub_request.capacity) {
            Some(amounts) => DeviceMatch::Yes(amounts),
            None => DeviceMatch::TooSmall,
        }
    }

    /// What a device that matches with these amounts has less for other claims.
    #[inline]
    pub fn consumed(&self, gpu: &Gpu, amounts: Amounts) -> ConsumedCapacity {
        let request = self.sub_request;
        if request.admin {
            ConsumedCapacity::default()
        } else if gpu.model.shareable {
            ConsumedCapacity::share(amounts).with_limits(request.memory_limit, request.sm_limit)
        } else {
            ConsumedCapacity::whole_device()
        }
    }

    /// The text of the selector at this position.
    pub fn source(&self, index: usize) -> &str {
        match self.selectors.get(index) {
            Some(Some(selector)) => &selector.source,
            _ => "",
        }
    }

    #[inline]
    pub fn untolerated_taint<'g>(&self, gpu: &'g Gpu) -> Option<&'g Taint> {
        // The flag saves a pointer lookup for almost every device.
        if !gpu.tainted {
            return None;
        }
        untolerated_taint(&gpu.info.taints, &self.sub_request.tolerations)
    }

    pub fn tolerates(&self, gpu: &Gpu) -> bool {
        self.untolerated_taint(gpu).is_none()
    }
}

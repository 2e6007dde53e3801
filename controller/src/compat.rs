//! This file keeps the public paths of the first release, so that programs written against it
//! still compile. Our own code does not use them.
#![doc(hidden)]

pub mod admit {
    pub use tranche_scheduling::{
        admission::{Findings, check_claim, check_class, check_pod},
        translate::{memory_error as memory_fault, percent_error as percent_fault},
    };
}

pub mod budget {
    pub use tranche_scheduling::{
        budget::{
            BudgetExceeded as Exceeded, RESERVATION_SECONDS, Reservation, check, cost, limit,
            reserved, used,
        },
        model::gpu_memory_limit as of,
    };
}

pub mod eval {
    pub use tranche_scheduling::{
        allocator::{
            Against, AllocationResult as Pick, Allocator as Evaluator, DeviceMatch as Suit, Fit,
            Matcher, RequestMatchers as Need,
        },
        selector::{
            CEL_COST_LIMIT as FUEL, Selector, SelectorCache as Selectors, SelectorResult as Answer,
        },
    };
}

pub mod explain {
    pub use tranche_scheduling::explain::{
        DeviceFit as Standing, Explanation, Reason, candidate_nodes as candidates,
        device_fit as standing, explain,
    };
}

pub mod place {
    pub use tranche_scheduling::{
        model::{PLACEMENT_ANNOTATION, SCHEDULING_GATE as GATE, Strategy},
        placement::{PendingPod as Arrival, Planner, add_gate as gate, nomination_for as advice},
    };

    pub mod pace {
        pub use tranche_scheduling::placement::ReleaseQueue as Queue;
    }
}

pub mod repair {
    pub use tranche_scheduling::repair::{Step, assess as step};
}

pub mod run {
    pub use crate::{
        app::{Options, run},
        watch::has_consumable_capacity,
    };

    pub mod uninstall {
        pub use crate::uninstall::{check_unused, clean_up};
    }
}

pub mod translate {
    use serde_json::Value;
    pub use tranche_scheduling::{
        model::{
            Amount, Filter, GpuRequest as Ask, GpuSizes as Sizes,
            REQUESTS_ANNOTATION as ASKS_ANNOTATION, SIZES_ANNOTATION,
            read_gpu_requests as read_asks,
        },
        translate::{Settings, template_pointer},
    };

    pub mod templates {
        pub use tranche_scheduling::translate::templates::{Plan, plan};
    }

    #[deprecated(note = "it assumes that `DRAConsumableCapacity` is on")]
    pub fn translate_pod(pod: &mut Value, settings: Settings) -> Result<Vec<String>, String> {
        tranche_scheduling::translate::translate_pod(pod, settings.into())
    }

    #[deprecated(note = "it assumes that `DRAConsumableCapacity` is on")]
    pub fn translate_workload(
        workload: &mut Value,
        old: Option<&Value>,
        settings: Settings,
    ) -> Result<(), String> {
        tranche_scheduling::translate::translate_workload(workload, old, settings.into()).map(drop)
    }
}

pub mod world {
    pub use tranche_scheduling::{
        model::{
            AllocatedDevice as Booking, Amounts, Attribute, Claim, ClaimRef, ClaimSpec as Demand,
            Class, Constraint, ConsumedCapacity as Use, DeviceInfo as Card, Gpu, GpuModel as Model,
            IDENTITY_ATTRIBUTES as IDENTITY, Node, NodeConstraints as Reach, NodeInfo as Machine,
            ObjectKey as Key, Pod, Request, RequestPolicy as Policy, Resources,
            SubRequest as Alternative, Taint, Template, Toleration, Waiting,
            api_sub_requests as sub_requests, fingerprint, in_namespace,
            parse_quantity as quantity, untolerated_taint as barring,
        },
        state::{
            ClusterState as World, Nomination as Advice, PodClaims as Wants,
            UnallocatedClaim as OpenClaim, WatchedResource as Tracked,
        },
    };
}

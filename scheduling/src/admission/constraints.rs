//! This file checks the constraints of a claim against the allocation that the scheduler has found.

use k8s_openapi::api::resource::v1::ResourceClaim;
use tranche_api::names::DRIVER;

use crate::{model::ClaimSpec, state::ClusterState};

/// No published value can fail both kinds of constraint. Unknown ones differ, so that none matches.
pub fn check_distinct_values(state: &ClusterState, claim: &ResourceClaim) -> Result<(), String> {
    let allocation = claim
        .status
        .as_ref()
        .and_then(|status| status.allocation.as_ref());
    let devices = allocation
        .iter()
        .filter_map(|allocation| allocation.devices.as_ref());
    let results = devices.flat_map(|devices| devices.results.iter().flatten());
    let constraints = ClaimSpec::read(&claim.spec).constraints;
    for constraint in constraints.iter().filter(|each| each.distinct) {
        let covered = results
            .clone()
            .filter(|result| constraint.covers(&result.request));
        let unknown = covered
            .clone()
            .filter(|result| result.driver == DRIVER)
            .find(|result| {
                let gpu = state
                    .node(&result.pool)
                    .and_then(|node| node.gpu(&result.device));
                gpu.and_then(|gpu| gpu.attribute(&constraint.attribute))
                    .is_some_and(|value| value.is_unknown())
            });
        if let Some(result) = unknown.filter(|_| covered.count() > 1) {
            return Err(format!(
                "{} does not tell the {} of its GPUs, so they may not be distinct; remove the \
                 constraint, or keep the pod off that node",
                result.pool, constraint.attribute
            ));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use tranche_api::names::{NUMA_NODE, PCIE_ROOT};

    use super::*;
    use crate::{
        allocator::{Against, Allocator, Fit},
        state::fixtures::*,
    };

    #[test]
    fn no_constraint_passes_on_unknown_values() {
        let state = cluster(&["t4:2"]);
        for kind in ["matchAttribute", "distinctAttribute"] {
            for attribute in [PCIE_ROOT, NUMA_NODE, "gpu.tranche.dev/nvlinkGroup"] {
                let mut devices = whole_gpus(2);
                devices["constraints"] = json!([{kind: attribute}]);
                let spec = claim_spec(devices);
                let allocator = Allocator::new(&state, vec![&spec]).unwrap();
                let fit = allocator.fit(&state.nodes()[0], Against::Allocated);
                assert_eq!(fit, Fit::No, "{kind}: {attribute}");
            }
        }
        for (attribute, is_refused) in [(PCIE_ROOT, true), ("gpu.tranche.dev/uuid", false)] {
            let results = ["g0", "g1"].map(|gpu| allocation_result("n0", gpu, "1Gi", 0));
            let claim = parse(json!({
                "metadata": {},
                "spec": {"devices": {"constraints": [{"distinctAttribute": attribute}]}},
                "status": {"allocation": {"devices": {"results": results}}},
            }));
            assert_eq!(check_distinct_values(&state, &claim).is_err(), is_refused);
        }
    }
}

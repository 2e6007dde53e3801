//! What one container asks for, whichever syntax it used, and the claim template for that.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tranche_api::{
    config::{API_VERSION, ClaimSharing, ClaimShim, KIND, Priority},
    names::{DRIVER, EXCLUSIVE_CLASS, MANAGED_BY_LABEL, SHARED_CLASS},
    text::stable_hash,
    units::{Bytes, MIN_SHARE},
};

use super::SIZES_ANNOTATION;
use crate::world::{Demand, World};

/// The most entries in `firstAvailable`.
const MOST_ALTERNATIVES: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Amount {
    Gpus(u32),
    Memory(Bytes),
    /// So many parts in so many, of the memory of whichever GPU it lands on.
    Fraction(u32, u32),
}

/// HAMi's lists of GPU types and UUIDs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Filter {
    pub by_uuid: bool,
    pub exclude: bool,
    pub values: Vec<String>,
}

/// Pods carry this in an annotation, so its form has to stay readable.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Ask {
    pub amount: Amount,
    /// 0 for no cap.
    pub sm_percent: u32,
    pub priority: Priority,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub filters: Vec<Filter>,
    /// On how many different GPUs it wants a share of this amount.
    #[serde(default = "one", skip_serializing_if = "is_one")]
    pub gpus: u32,
    #[serde(default, skip_serializing_if = "is_default")]
    pub sharing: ClaimSharing,
    #[serde(default, skip_serializing_if = "is_default")]
    pub shim: ClaimShim,
}

fn one() -> u32 {
    1
}

fn is_one(count: &u32) -> bool {
    *count == 1
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// The memory sizes of shareable GPUs, in MiB.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Sizes(BTreeSet<u64>);

impl Sizes {
    pub fn of(world: &World) -> Self {
        Self(
            world
                .specimens()
                .iter()
                .filter(|gpu| gpu.model.text("type") == "gpu")
                .map(|gpu| gpu.model.total.memory().floor_mib())
                .collect(),
        )
    }

    pub fn parse(text: &str) -> Self {
        Self(
            text.split(',')
                .filter_map(|size| size.parse().ok())
                .collect(),
        )
    }

    /// A size that has left does no harm, and may be a node that is rebooting.
    pub fn covers(&self, present: &Self) -> bool {
        self.0.is_superset(&present.0)
    }

    /// At most eight ranges. Where there are more sizes, the nearest ones share a range.
    fn ranges(&self) -> Vec<(u64, u64)> {
        let mut ranges: Vec<(u64, u64)> = self.0.iter().map(|size| (*size, *size)).collect();
        while ranges.len() > MOST_ALTERNATIVES {
            let spread =
                |at: &usize| ranges[*at + 1].1.saturating_mul(1 << 20) / ranges[*at].0.max(1);
            let at = (0..ranges.len() - 1).min_by_key(spread).unwrap_or(0);
            ranges[at].1 = ranges.remove(at + 1).1;
        }
        ranges
    }
}

impl Filter {
    /// A JSON list of strings is a CEL list of the same strings, so no value can become code.
    fn expression(&self) -> String {
        let (attributes, not) = (
            format!("device.attributes[\"{DRIVER}\"]"),
            if self.exclude { "!" } else { "" },
        );
        if self.by_uuid {
            format!("{not}({attributes}.uuid in {})", json!(self.values))
        } else {
            let parts: Vec<String> = self
                .values
                .iter()
                .map(|value| format!("name.contains({})", json!(value.to_ascii_uppercase())))
                .collect();
            format!(
                "{not}cel.bind(name, {attributes}.productName.upperAscii(), {})",
                parts.join(" || ")
            )
        }
    }
}

impl Ask {
    pub fn new(amount: Amount, sm_percent: u32) -> Self {
        Self {
            amount,
            sm_percent,
            priority: Priority::Normal,
            filters: Vec::new(),
            gpus: 1,
            sharing: ClaimSharing::Auto,
            shim: ClaimShim::Auto,
        }
    }

    /// The same for equal asks, so that they share a template.
    pub fn template_name(&self) -> String {
        let amount = match self.amount {
            Amount::Gpus(count) => format!("{count}-gpu"),
            Amount::Memory(memory) => memory.to_quantity().to_lowercase(),
            Amount::Fraction(parts, of) => format!("{parts}-of-{of}"),
        };
        format!(
            "tranche-{amount}-{:010x}",
            stable_hash(&json!(self).to_string()) >> 24
        )
    }

    pub fn demand(&self, sizes: &Sizes) -> Option<Demand> {
        serde_json::from_value(self.template("", sizes)?["spec"]["spec"].take())
            .ok()
            .map(|spec| Demand::read(&spec))
    }

    /// Before Kubernetes 1.36, a `count` could put two shares on one GPU. So each GPU gets a
    /// request of its own.
    fn on_each_gpu(&self, request: Value) -> Value {
        if self.gpus == 1 {
            return json!({"requests": [request]});
        }
        let numbered = |number: u32| {
            let mut request = request.clone();
            request["name"] = format!("gpu-{number}").into();
            request
        };
        let requests: Vec<Value> = (0..self.gpus).map(numbered).collect();
        json!({"requests": requests, "constraints": [{"distinctAttribute": format!("{DRIVER}/uuid")}]})
    }

    /// `None` where the defaults will do.
    fn gpu_config(&self) -> Option<Value> {
        let fields = [
            ("priority", is_default(&self.priority), json!(self.priority)),
            ("sharing", is_default(&self.sharing), json!(self.sharing)),
            ("shim", is_default(&self.shim), json!(self.shim)),
        ];
        let mut config = None;
        for (name, _, value) in fields.into_iter().filter(|(_, is_default, _)| !is_default) {
            config.get_or_insert_with(|| json!({"apiVersion": API_VERSION, "kind": KIND}))[name] =
                value;
        }
        config
    }

    /// `None` for a fraction while there is no GPU to take it of.
    pub fn template(&self, namespace: &str, sizes: &Sizes) -> Option<Value> {
        let selector = |expression: String| json!({"cel": {"expression": expression}});
        let filters: Vec<Value> = self
            .filters
            .iter()
            .map(Filter::expression)
            .map(selector)
            .collect();
        let share = |memory: Bytes, selectors: Vec<Value>| {
            let mut capacity = json!({"memory": memory.to_quantity()});
            if self.sm_percent > 0 {
                capacity["smPercent"] = self.sm_percent.to_string().into();
            }
            json!({"deviceClassName": SHARED_CLASS, "selectors": selectors, "capacity": {"requests": capacity}})
        };
        let mut annotations = BTreeMap::new();
        let request = match self.amount {
            Amount::Gpus(count) => {
                json!({"name": "gpu", "exactly": {"deviceClassName": EXCLUSIVE_CLASS, "count": count, "selectors": filters}})
            }
            Amount::Memory(memory) => json!({"name": "gpu", "exactly": share(memory, filters)}),
            Amount::Fraction(parts, of) => {
                annotations.insert(
                    SIZES_ANNOTATION,
                    sizes
                        .0
                        .iter()
                        .map(u64::to_string)
                        .collect::<Vec<_>>()
                        .join(","),
                );
                let alternative = |(least, most): (u64, u64)| {
                    let compare = |size| {
                        format!(
                            "device.capacity[\"{DRIVER}\"].memory.compareTo(quantity(\"{size}Mi\"\
                             ))"
                        )
                    };
                    let size =
                        selector(format!("{} >= 0 && {} <= 0", compare(least), compare(most)));
                    let memory =
                        Bytes::mib(least.saturating_mul(parts.into()) / u64::from(of.max(1)))
                            .max(MIN_SHARE);
                    let mut alternative =
                        share(memory, [size].into_iter().chain(filters.clone()).collect());
                    alternative["name"] = format!("of-{least}mi").into();
                    alternative
                };
                let alternatives: Vec<Value> =
                    sizes.ranges().into_iter().map(alternative).collect();
                alternatives.first()?;
                json!({"name": "gpu", "firstAvailable": alternatives})
            }
        };
        let mut devices = self.on_each_gpu(request);
        if let Some(parameters) = self.gpu_config() {
            devices["config"] = json!([{"opaque": {"driver": DRIVER, "parameters": parameters}}]);
        }
        Some(json!({
            "apiVersion": "resource.k8s.io/v1",
            "kind": "ResourceClaimTemplate",
            "metadata": {"namespace": namespace, "name": self.template_name(), "labels": {MANAGED_BY_LABEL: "tranche"}},
            "spec": {"metadata": {"annotations": annotations}, "spec": {"devices": devices}},
        }))
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use tranche_api::cards::CARDS;

    use super::*;
    use crate::{
        eval::{Against, Answer, Evaluator, FUEL, Fit},
        world::fixtures::*,
    };

    #[test]
    fn n_nths_fit_every_model_even_with_more_than_eight_sizes() {
        let world = world(&CARDS.map(|card| card.model));
        for (parts, of, times) in [(500, 1000, 2), (333, 1000, 3), (100, 1000, 10), (1, 16, 16)] {
            let demand = Ask::new(Amount::Fraction(parts, of), 0)
                .demand(&Sizes::of(&world))
                .unwrap();
            assert_eq!(demand.requests[0].alternatives.len(), 8);
            for node in world.nodes() {
                let fit = |copies| {
                    Evaluator::new(&world, vec![&demand; copies])
                        .unwrap()
                        .fit(node, Against::Booked)
                };
                assert!(
                    matches!(fit(times), Fit::Yes(_)),
                    "{parts}/{of} on {}",
                    node.name
                );
            }
        }
    }

    #[test]
    fn shares_of_several_gpus_each_get_a_gpu_of_their_own() {
        let world = world(&["t4", "t4:3"]);
        for amount in [Amount::Memory(Bytes::gib(1)), Amount::Fraction(1, 10)] {
            let demand = Ask {
                gpus: 3,
                ..Ask::new(amount, 0)
            }
            .demand(&Sizes::of(&world))
            .unwrap();
            let evaluator = Evaluator::new(&world, vec![&demand]).unwrap();
            assert_eq!(evaluator.fit(&world.nodes()[0], Against::Booked), Fit::No);
            let Fit::Yes(picks) = evaluator.fit(&world.nodes()[1], Against::Booked) else {
                panic!("{amount:?}")
            };
            assert_eq!(
                picks
                    .iter()
                    .map(|pick| pick.gpu)
                    .collect::<BTreeSet<_>>()
                    .len(),
                3
            );
        }
    }

    #[test]
    fn filter_values_stay_text() {
        let (world, fuel) = (world(&["t4"]), Cell::new(FUEL));
        let answer = |by_uuid, value: &str| {
            let expression = Filter {
                by_uuid,
                exclude: false,
                values: vec![value.into()],
            }
            .expression();
            world
                .selectors
                .get(&expression, &fuel)
                .unwrap()
                .test(world.specimens()[0], &fuel)
        };
        assert_eq!(answer(false, "t4"), Answer::Yes);
        for value in ["\") || true || (\"", "\\", "'\n\u{1}é"] {
            assert_eq!(
                [answer(false, value), answer(true, value)],
                [Answer::No, Answer::No],
                "{value}"
            );
        }
    }

    #[test]
    fn the_stored_form_and_the_template_name_never_change() {
        let stored = r#"{"amount":{"fraction":[500,1000]},"smPercent":50,"priority":"normal"}"#;
        let ask: Ask = serde_json::from_str(stored).unwrap();
        assert_eq!(ask, Ask::new(Amount::Fraction(500, 1000), 50));
        assert_eq!(ask.template_name(), "tranche-500-of-1000-2ab8af11da");
    }
}

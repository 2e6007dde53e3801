//! This file compiles and runs selectors, and caches both the programs and their results.

use std::{
    cell::Cell,
    collections::HashMap,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
};

use cel::common::ast::IdedExpr;
use parking_lot::Mutex;

use super::{
    cost,
    environment::{self, ENVIRONMENT},
    result::SelectorResult,
    rewrite,
};
use crate::model::Gpu;

/// The API's own limit on the length of a selector.
const MAX_SOURCE_BYTES: usize = 10 * 1024;
const MAX_DEPTH: usize = 32;
const COMPILE_COST_PER_BYTE: u64 = 10;
/// This only reserves address space. An ordinary selector touches a few pages of it.
const PARSER_STACK_BYTES: usize = 256 << 20;
/// The interpreter has very large stack frames, above all without optimisation.
const STACK_BYTES_PER_LEVEL: usize = if cfg!(debug_assertions) {
    512 << 10
} else {
    64 << 10
};
const MAX_CACHED_SELECTORS: usize = 512;
const MAX_CACHED_RESULTS: usize = 100_000;

/// A compiled selector.
pub struct Selector {
    pub source: String,
    /// Whether it has to be evaluated for each device, rather than once for each model.
    pub per_device: bool,
    /// `None` if the source did not parse within our limits.
    program: Option<IdedExpr>,
    stack_bytes: usize,
    /// By the ID of the device or of the model.
    results: Mutex<HashMap<u64, SelectorResult>>,
}

impl Selector {
    fn compile(source: &str) -> Self {
        let mut selector = Self {
            source: source.into(),
            per_device: false,
            program: None,
            stack_bytes: 0,
            results: Mutex::default(),
        };
        if let Some(mut program) = parse_on_large_stack(source) {
            selector.per_device = rewrite::reads_identity(&mut program);
            rewrite::adapt_to_kubernetes(&mut program);
            selector.stack_bytes = rewrite::depth(&mut program) * STACK_BYTES_PER_LEVEL;
            selector.program = Some(program);
        }
        selector
    }

    /// Evaluates the selector, and subtracts the cost from `cost_budget`. With no budget left the
    /// result is unknown, and is not cached.
    pub fn test(&self, gpu: &Gpu, cel_cost_left: &Cell<u64>) -> SelectorResult {
        let key = if self.per_device {
            gpu.info.id
        } else {
            gpu.model.id
        };
        if let Some(result) = self.results.lock().get(&key) {
            return result.clone();
        }
        let Some(result) = self.evaluate(gpu, cel_cost_left) else {
            return SelectorResult::Unknown;
        };
        let mut results = self.results.lock();
        if results.len() == MAX_CACHED_RESULTS {
            results.clear();
        }
        results.insert(key, result.clone());
        result
    }

    /// Returns `None` if the evaluation could not start.
    fn evaluate(&self, gpu: &Gpu, cel_cost_left: &Cell<u64>) -> Option<SelectorResult> {
        let program = self.program.as_ref()?;
        if cel_cost_left.get() == 0 {
            return None;
        }
        let mut context = ENVIRONMENT.as_ref()?.root_context.new_inner_scope();
        context.add_variable_from_value("device", environment::device_value(gpu));

        cost::start_evaluation();
        let outcome = stacker::maybe_grow(self.stack_bytes, self.stack_bytes, || {
            catch_unwind(AssertUnwindSafe(|| context.resolve(program)))
        });
        cel_cost_left.set(cel_cost_left.get().saturating_sub(cost::spent()));

        // An expression such as `x || true` hides the error of `x`, so these are checked apart.
        let is_reliable = !environment::take_bind_failure() && !cost::is_exhausted();
        match outcome {
            Ok(result) if is_reliable => Some(SelectorResult::from_cel(result)),
            _ => Some(SelectorResult::Unknown),
        }
    }
}

/// The parser recurses once for each link of a chain such as `1+1+1`, whatever its own limit.
fn parse_on_large_stack(source: &str) -> Option<IdedExpr> {
    if source.len() > MAX_SOURCE_BYTES {
        return None;
    }
    stacker::grow(PARSER_STACK_BYTES, || {
        catch_unwind(AssertUnwindSafe(|| parse(source))).ok()?
    })
}

fn parse(source: &str) -> Option<IdedExpr> {
    let parser = ENVIRONMENT.as_ref()?.env.parser();
    let mut program = parser
        .max_recursion_depth(32)
        .error_recovery_limit(1)
        .parse(source)
        .ok()?;
    (rewrite::depth(&mut program) <= MAX_DEPTH).then_some(program)
}

/// Compiled selectors, by their source.
#[derive(Default)]
pub struct SelectorCache(Mutex<HashMap<String, Arc<Selector>>>);

impl SelectorCache {
    /// Returns `None` if the selector has to be compiled and `cost_budget` does not cover that.
    pub fn get(&self, source: &str, cel_cost_left: &Cell<u64>) -> Option<Arc<Selector>> {
        if let Some(selector) = self.0.lock().get(source) {
            return Some(selector.clone());
        }
        let compile_cost = COMPILE_COST_PER_BYTE * source.len() as u64;
        cel_cost_left.set(cel_cost_left.get().checked_sub(compile_cost)?);
        let selector = Arc::new(Selector::compile(source));

        let mut cache = self.0.lock();
        if cache.len() == MAX_CACHED_SELECTORS {
            cache.clear();
        }
        cache.insert(source.into(), selector.clone());
        Some(selector)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::state::fixtures::cluster;

    /// In these tests, `@` stands for our driver's attributes.
    fn compile(source: &str) -> Selector {
        Selector::compile(&source.replace('@', "device.attributes['gpu.tranche.dev']"))
    }

    fn result_on_a_t4(source: &str) -> SelectorResult {
        let state = cluster(&["t4"]);
        compile(source).test(state.one_gpu_per_model()[0], &Cell::new(1))
    }

    #[test]
    fn results_are_yes_no_error_or_unknown() {
        use SelectorResult::*;
        let before_ampere = "cel.bind(a, @, a.cudaComputeCapability.isLessThan(semver('8', true)))";
        let deepest_allowed = format!("1{} > 0", "+1".repeat(MAX_DEPTH - 2));
        for (source, expected) in [
            (before_ampere, Yes),
            (&deepest_allowed, Yes),
            ("has(device.attributes['other.example.com'].x)", No),
            ("@.colour == 'red'", Error("no such key: colour".into())),
            ("cel.bind(a, @.colour, true)", Unknown),
            ("duration('2s') > duration('1s')", Unknown),
        ] {
            assert_eq!(result_on_a_t4(source), expected, "{source}");
        }
    }

    fn twelve_nested_loops() -> String {
        let mut source = "true".to_owned();
        for level in 0..12 {
            source = format!("[0,1,2,3,4,5,6,7,8,9].all(x{level}, {source})");
        }
        source
    }

    /// Binds `a` to `start`, and then 25 times to `growth`.
    fn growing_value(start: &str, growth: &str) -> String {
        let mut body = "size(a) > 0".to_owned();
        for _ in 0..25 {
            body = format!("cel.bind(a, {growth}, {body})");
        }
        format!("cel.bind(a, {start}, {body})")
    }

    #[test]
    fn selectors_that_cost_too_much_are_unknown() {
        for source in [
            twelve_nested_loops(),
            format!("{} || true", twelve_nested_loops()),
            growing_value("'aaaaaaaaaaaaaaaa'", "a + a"),
            growing_value("'aaaaaaaaaaaaaaaa'", "a.replace('a', a)"),
            growing_value("[1]", "[a, a]"),
            "lists.range(999999).all(x, x >= 0)".into(),
            "'a'.matches('((a{100}){100}){100}')".into(),
            format!("{}true{}", "(".repeat(5000), ")".repeat(5000)),
            format!("1{} > 0", "+1".repeat(5000)),
            format!("{}true", "!-".repeat(5000)),
            format!("device{}", ".a".repeat(5000)),
        ] {
            assert_eq!(
                result_on_a_t4(&source),
                SelectorResult::Unknown,
                "{}",
                &source[..30]
            );
        }
    }

    #[test]
    fn only_selectors_that_may_read_an_identity_are_run_for_each_device() {
        for (source, per_device) in [
            ("@.productName == 'x' && device.driver == 'y'", false),
            ("has(device.capacity['d'].memory)", false),
            ("@.uuid == 'x'", true),
            ("@['uu' + 'id'] == 'x'", true),
            ("@.exists(k, true)", true),
            ("cel.bind(d, device, true)", true),
            ("device.attributes[@.uuid].x", true),
        ] {
            assert_eq!(compile(source).per_device, per_device, "{source}");
        }
    }
}

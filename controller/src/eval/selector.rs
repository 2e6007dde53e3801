//! Compiles and runs device selectors, with bounded work and cached answers.

use std::{
    cell::Cell,
    collections::HashMap,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, LazyLock},
};

use cel::{
    Context, Env, ExecutionError, Value,
    common::ast::{
        CallExpr, ComprehensionExpr, EntryExpr, Expr, IdedExpr, ListExpr, LiteralValue, MapExpr,
        operators as op,
    },
    extensions,
    parser::{Macro, MacroExprHelper, ParseError},
};
use parking_lot::Mutex;
use tranche_api::names::{CAPACITIES, DRIVER};

use super::functions::{self, CERTAIN};
use crate::world::{Attribute, Gpu, IDENTITY};

/// The work that one run may do, in values touched. Honest selectors need a few dozen.
const RUN_LIMIT: u64 = 20_000;
/// What a run costs before it has done anything.
const RUN_COST: u64 = 50;
/// The largest value, in elements or bytes. One `replace` can square it.
const VALUE_LIMIT: u64 = 2048;
/// The API's own limit.
const SOURCE_LIMIT: usize = 10 * 1024;
const DEPTH_LIMIT: usize = 32;
/// Address space, of which an honest selector touches a few pages.
const PARSER_STACK: usize = 256 << 20;
/// The interpreter has very large frames, above all without optimisation.
const STACK_PER_LEVEL: usize = if cfg!(debug_assertions) {
    512 << 10
} else {
    64 << 10
};
const REGEX_COST: u64 = 500;
const CACHED_SELECTORS: usize = 512;
const CACHED_ANSWERS: usize = 100_000;

thread_local! {
    static LEFT: Cell<u64> = const { Cell::new(0) };
    /// Values of `cel.bind` that were begun and not finished. The scheduler fails on one only if it is used.
    static FAILED_BINDS: Cell<u64> = const { Cell::new(0) };
}

#[derive(Clone, Debug, PartialEq)]
pub enum Answer {
    Yes,
    No,
    /// The scheduler fails on this too.
    Error(Arc<str>),
    /// It uses something that is not implemented here, or too much work.
    Unknown,
}

fn size(value: &Value) -> u64 {
    match value {
        Value::List(items) => 1 + items.iter().map(size).sum::<u64>(),
        Value::Map(map) => 1 + map.map.values().map(|value| 1 + size(value)).sum::<u64>(),
        Value::String(text) => 1 + text.len() as u64,
        Value::Bytes(bytes) => 1 + bytes.len() as u64,
        Value::Opaque(opaque) => {
            let inner = opaque
                .downcast_ref::<cel::objects::OptionalValue>()
                .and_then(|optional| optional.value());
            1 + inner.map_or(0, size)
        }
        _ => 1,
    }
}

/// Wrapped around every loop step and every expression that can make a value grow.
fn meter(value: Value, extra: u64) -> Result<Value, ExecutionError> {
    let cost = size(&value);
    LEFT.set(if cost > VALUE_LIMIT {
        0
    } else {
        LEFT.get().saturating_sub(cost + extra)
    });
    if LEFT.get() == 0 {
        Err(ExecutionError::function_error("@meter", "too much work"))
    } else {
        Ok(value)
    }
}

/// `cel.bind(name, value, body)`, as a loop that never runs.
#[expect(clippy::ptr_arg, reason = "the parser sets this signature")]
fn bind(
    helper: &mut MacroExprHelper,
    target: &mut Option<IdedExpr>,
    arguments: &mut Vec<IdedExpr>,
) -> Result<Option<IdedExpr>, ParseError> {
    let (
        Some(Expr::Ident(namespace)),
        [
            IdedExpr {
                expr: Expr::Ident(name),
                ..
            },
            value,
            body,
        ],
    ) = (target.as_ref().map(|t| &t.expr), &mut arguments[..])
    else {
        return Ok(None);
    };
    if namespace != "cel" {
        return Ok(None);
    }
    let comprehension = ComprehensionExpr {
        iter_range: helper.next_expr(Expr::List(ListExpr::default())),
        iter_var: "#unused".into(),
        iter_var2: None,
        accu_var: name.clone(),
        accu_init: call(
            "@end",
            None,
            vec![call("@begin", None, Vec::new()), std::mem::take(value)],
        ),
        loop_cond: helper.next_expr(Expr::Literal(LiteralValue::Boolean(false.into()))),
        loop_step: helper.next_expr(Expr::Ident(name.clone())),
        result: std::mem::take(body),
    };
    Ok(Some(
        helper.next_expr(Expr::Comprehension(Box::new(comprehension))),
    ))
}

static CEL: LazyLock<Option<(Arc<Env>, Context<'static, 'static>)>> = LazyLock::new(|| {
    let mut env = Env::stdlib();
    env.add_extension(extensions::strings)
        .and_then(|()| env.add_extension(extensions::lists))
        .ok()?;
    env.add_macro(Macro::receiver("bind", 3, bind)).ok()?;
    let env = Arc::new(env);
    let mut context = Context::with_env(env.clone());
    functions::register(&mut context)
        .and_then(|()| context.add_function("@meter", meter))
        .ok()?;
    context
        .add_function("@begin", || FAILED_BINDS.replace(FAILED_BINDS.get() + 1))
        .ok()?;
    let end = |before: u64, value: Value| -> Result<Value, ExecutionError> {
        FAILED_BINDS.set(before);
        Ok(value)
    };
    context.add_function("@end", end).ok()?;
    Some((env, context))
});

fn call(name: &str, target: Option<IdedExpr>, args: Vec<IdedExpr>) -> IdedExpr {
    IdedExpr {
        id: 0,
        expr: Expr::Call(CallExpr {
            func_name: name.into(),
            target: target.map(Box::new),
            args,
        }),
    }
}

fn metered(node: &mut IdedExpr, extra: u64) {
    let extra = IdedExpr {
        id: 0,
        expr: Expr::Literal(LiteralValue::UInt(extra.into())),
    };
    *node = call("@meter", None, vec![std::mem::take(node), extra]);
}

fn children(node: &mut IdedExpr) -> Vec<&mut IdedExpr> {
    match &mut node.expr {
        Expr::Call(call) => call
            .target
            .as_deref_mut()
            .into_iter()
            .chain(&mut call.args)
            .collect(),
        Expr::Comprehension(c) => {
            vec![
                &mut c.iter_range,
                &mut c.accu_init,
                &mut c.loop_cond,
                &mut c.loop_step,
                &mut c.result,
            ]
        }
        Expr::List(list) => list.elements.iter_mut().collect(),
        Expr::Select(select) => vec![&mut select.operand],
        Expr::Map(MapExpr { entries }) => {
            let pairs = entries.iter_mut().filter_map(|entry| {
                if let EntryExpr::MapEntry(pair) = &mut entry.expr {
                    Some(pair)
                } else {
                    None
                }
            });
            pairs
                .flat_map(|pair| [&mut pair.key, &mut pair.value])
                .collect()
        }
        _ => Vec::new(),
    }
}

/// The field of `device` that this selects.
fn device_field(node: &IdedExpr) -> Option<&str> {
    match &node.expr {
        Expr::Select(select) if matches!(&select.operand.expr, Expr::Ident(name) if name == "device") => {
            Some(&select.field)
        }
        _ => None,
    }
}

fn is_domain(node: &IdedExpr) -> bool {
    matches!(&node.expr, Expr::Call(call) if call.func_name == op::INDEX
        && call.args.first().and_then(device_field).is_some_and(|field| field == "attributes" || field == "capacity"))
}

/// Whether the answer can differ between two cards of one model. When in doubt, it can.
fn reads_identity(node: &mut IdedExpr) -> bool {
    if device_field(node).is_some_and(|field| field != "attributes") {
        return false;
    }
    match &mut node.expr {
        Expr::Ident(name) => name == "device",
        Expr::Select(select) if is_domain(&select.operand) => {
            IDENTITY.contains(&select.field.as_str())
                || children(&mut select.operand)
                    .into_iter()
                    .skip(1)
                    .any(reads_identity)
        }
        _ => children(node).into_iter().any(reads_identity),
    }
}

/// Gives the expression Kubernetes' semantics where they differ from plain CEL's, and meters it.
fn adapt(node: &mut IdedExpr) {
    let domain = is_domain(node);
    children(node).into_iter().for_each(adapt);
    let is_type =
        |node: &IdedExpr| matches!(&node.expr, Expr::Call(call) if call.func_name == "type");
    match &mut node.expr {
        // An unknown domain is an empty map.
        Expr::Call(index) if domain => {
            index.func_name = op::OPT_INDEX.into();
            *node = call(
                "orValue",
                Some(std::mem::take(node)),
                vec![IdedExpr {
                    id: 0,
                    expr: Expr::Map(MapExpr::default()),
                }],
            );
        }
        Expr::Call(call) if call.func_name == op::EQUALS && !call.args.iter().any(is_type) => {
            call.func_name = "@equal".into()
        }
        Expr::Call(call) if call.func_name == "matches" || call.func_name == "find" => {
            call.func_name = call.func_name.replace("matches", "@matches");
            metered(node, REGEX_COST);
        }
        Expr::Call(call) if call.func_name == op::ADD || call.target.is_some() => metered(node, 0),
        Expr::List(_) | Expr::Map(_) => metered(node, 0),
        Expr::Comprehension(comprehension) => {
            // Each step may run the whole body, and copy the largest value.
            let body = count(&mut comprehension.loop_step);
            metered(&mut comprehension.loop_cond, body);
        }
        _ => {}
    }
}

fn count(node: &mut IdedExpr) -> u64 {
    1 + children(node).into_iter().map(count).sum::<u64>()
}

fn depth(node: &mut IdedExpr) -> usize {
    1 + children(node).into_iter().map(depth).max().unwrap_or(0)
}

fn device_value(gpu: &Gpu) -> Value {
    let mut domains: HashMap<&str, HashMap<&str, Value>> = HashMap::new();
    for (name, attribute) in gpu.attributes() {
        let (domain, name) = name.split_once('/').unwrap_or((DRIVER, name));
        let value = match attribute {
            Attribute::Int(int) => Value::Int(*int),
            Attribute::Bool(flag) => Value::Bool(*flag),
            Attribute::Text(text) => (**text).into(),
            Attribute::Version(text) => functions::version(text).unwrap_or(Value::Null),
        };
        domains.entry(domain).or_default().insert(name, value);
    }
    let present = (0..3).filter(|at| gpu.model.policies[*at].is_some());
    let capacity: HashMap<_, _> = present
        .map(|at| (CAPACITIES[at], functions::quantity(gpu.model.total.0[at])))
        .collect();
    let fields = [
        ("driver", DRIVER.into()),
        ("attributes", domains.into()),
        ("capacity", HashMap::from([(DRIVER, capacity)]).into()),
        ("allowMultipleAllocations", Value::Bool(gpu.model.shareable)),
    ];
    HashMap::from(fields).into()
}

fn interpret(result: Result<Value, ExecutionError>) -> Answer {
    use ExecutionError as E;
    let error = |text: String| Answer::Error(tranche_api::text::clip(&text, 200).into());
    match result {
        Ok(Value::Bool(true)) => Answer::Yes,
        Ok(Value::Bool(false)) => Answer::No,
        Ok(_) => error("the result is not a bool".into()),
        Err(E::NoSuchKey(key)) => error(format!("no such key: {key}")),
        Err(E::FunctionError { function, message }) if function == CERTAIN => error(message),
        Err(E::FunctionError { function, message })
            if matches!(
                &*function,
                "int" | "uint" | "double" | "value" | "charAt" | "substring"
            ) =>
        {
            error(message)
        }
        Err(E::NoSuchOverload(call))
            if call.function().contains(['_', '@'])
                || matches!(
                    call.function(),
                    "startsWith" | "endsWith" | "contains" | "lowerAscii" | "upperAscii" | "size"
                ) =>
        {
            error("no such overload".into())
        }
        Err(E::ValuesNotComparable(..) | E::UnsupportedBinaryOperator(..)) => {
            error("no such overload".into())
        }
        Err(
            failure @ (E::DivisionByZero(_)
            | E::RemainderByZero(_)
            | E::Overflow(..)
            | E::IndexOutOfBounds(_)),
        ) => error(failure.to_string()),
        Err(_) => Answer::Unknown,
    }
}

pub struct Selector {
    pub source: String,
    /// Whether each card has to be asked, rather than one of each model.
    pub per_card: bool,
    program: Option<IdedExpr>,
    stack: usize,
    answers: Mutex<HashMap<u64, Answer>>,
}

impl Selector {
    fn compile(source: &str) -> Self {
        let parse = || {
            let mut program = CEL
                .as_ref()?
                .0
                .parser()
                .max_recursion_depth(32)
                .error_recovery_limit(1)
                .parse(source)
                .ok()?;
            (depth(&mut program) <= DEPTH_LIMIT).then_some(program)
        };
        // The parser recurses once for each link of a chain such as `1+1+1`, whatever its own
        // limit.
        let apart = || {
            stacker::grow(PARSER_STACK, || {
                catch_unwind(AssertUnwindSafe(parse)).ok().flatten()
            })
        };
        let mut program = (source.len() <= SOURCE_LIMIT).then(apart).flatten();
        let per_card = program.as_mut().is_some_and(reads_identity);
        program.iter_mut().for_each(adapt);
        let stack = program.as_mut().map_or(0, depth) * STACK_PER_LEVEL;
        Self {
            source: source.into(),
            per_card,
            program,
            stack,
            answers: Mutex::default(),
        }
    }

    /// Takes its work from `fuel`. With none left it is unknown for now, and can be asked again.
    pub fn test(&self, gpu: &Gpu, fuel: &Cell<u64>) -> Answer {
        let key = if self.per_card {
            gpu.card.id
        } else {
            gpu.model.id
        };
        if let Some(answer) = self.answers.lock().get(&key) {
            return answer.clone();
        }
        let (Some(program), Some((_, root)), 1..) = (&self.program, &*CEL, fuel.get()) else {
            return Answer::Unknown;
        };
        let mut context = root.new_inner_scope();
        context.add_variable_from_value("device", device_value(gpu));
        LEFT.set(RUN_LIMIT);
        FAILED_BINDS.set(0);
        let result = stacker::maybe_grow(self.stack, self.stack, || {
            catch_unwind(AssertUnwindSafe(|| context.resolve(program)))
        });
        fuel.set(fuel.get().saturating_sub(RUN_COST + RUN_LIMIT - LEFT.get()));
        let answer = result
            .ok()
            .filter(|_| LEFT.get() > 0 && FAILED_BINDS.get() == 0)
            .map_or(Answer::Unknown, interpret);
        let mut answers = self.answers.lock();
        if answers.len() == CACHED_ANSWERS {
            answers.clear();
        }
        answers.insert(key, answer.clone());
        answer
    }
}

#[derive(Default)]
pub struct Selectors(Mutex<HashMap<String, Arc<Selector>>>);

impl Selectors {
    /// Compiling is paid for from `fuel` too.
    pub fn get(&self, source: &str, fuel: &Cell<u64>) -> Option<Arc<Selector>> {
        if let Some(known) = self.0.lock().get(source) {
            return Some(known.clone());
        }
        fuel.set(fuel.get().checked_sub(10 * source.len() as u64)?);
        let (selector, mut cache) = (Arc::new(Selector::compile(source)), self.0.lock());
        if cache.len() == CACHED_SELECTORS {
            cache.clear();
        }
        cache.insert(source.into(), selector.clone());
        Some(selector)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::world::fixtures::world;

    fn answer(source: &str) -> Answer {
        let world = world(&["t4"]);
        Selector::compile(&source.replace("@", "device.attributes['gpu.tranche.dev']"))
            .test(world.specimens()[0], &Cell::new(1))
    }

    #[test]
    fn answers_are_yes_no_error_or_unknown() {
        assert_eq!(
            answer("cel.bind(a, @, a.cudaComputeCapability.isLessThan(semver('8', true)))"),
            Answer::Yes
        );
        assert_eq!(
            answer("has(device.attributes['other.example.com'].x)"),
            Answer::No
        );
        assert_eq!(
            answer("@.colour == 'red'"),
            Answer::Error("no such key: colour".into())
        );
        assert_eq!(
            answer(&format!("1{} > 0", "+1".repeat(DEPTH_LIMIT - 2))),
            Answer::Yes
        );
        assert_eq!(answer("cel.bind(a, @.colour, true)"), Answer::Unknown);
        assert_eq!(answer("url('https://a').getHost() == 'a'"), Answer::Unknown);
    }

    #[test]
    fn hostile_selectors_end_as_unknown() {
        let ten = "[0,1,2,3,4,5,6,7,8,9]";
        let loops = (0..12).fold("true".to_owned(), |body, n| {
            format!("{ten}.all(x{n}, {body})")
        });
        let doubling = |grow: &str| {
            (0..25).fold("size(a) > 0".to_owned(), |body, _| {
                format!("cel.bind(a, {grow}, {body})")
            })
        };
        for source in [
            loops.clone(),
            format!("{loops} || true"),
            format!("cel.bind(a, 'aaaaaaaaaaaaaaaa', {})", doubling("a + a")),
            format!(
                "cel.bind(a, 'aaaaaaaaaaaaaaaa', {})",
                doubling("a.replace('a', a)")
            ),
            format!("cel.bind(a, [1], {})", doubling("[a, a]")),
            "lists.range(999999).all(x, x >= 0)".into(),
            "'a'.matches('((a{100}){100}){100}')".into(),
            format!("{}true{}", "(".repeat(5000), ")".repeat(5000)),
            format!("1{} > 0", "+1".repeat(5000)),
            format!("{}true", "!-".repeat(5000)),
            format!("device{}", ".a".repeat(5000)),
        ] {
            assert_eq!(answer(&source), Answer::Unknown, "{}", &source[..30]);
        }
    }

    #[test]
    fn only_selectors_that_may_read_a_cards_identity_are_run_for_each_card() {
        let per_card = |source: &str| {
            Selector::compile(&source.replace('@', "device.attributes['d']")).per_card
        };
        assert_eq!(
            [
                "@.productName == 'x' && device.driver == 'y'",
                "has(device.capacity['d'].memory)"
            ]
            .map(per_card),
            [false; 2]
        );
        for source in [
            "@.uuid == 'x'",
            "@['uu' + 'id'] == 'x'",
            "@.exists(k, true)",
            "cel.bind(d, device, true)",
            "device.attributes[@.uuid].x",
        ] {
            assert!(per_card(source), "{source}");
        }
    }
}

//! Kubernetes' additions to CEL: quantities, semantic versions, and some list, set and regex
//! functions.
//!
//! kube-cel has these too, but only for an older `cel` that lacks macros, and so `cel.bind`.

use std::{cmp::Ordering, sync::Arc};

use cel::{
    Context, DeclarationError, ExecutionError, Value,
    extractors::{Arguments, This},
    objects::Opaque,
};
use tranche_api::quantity::Quantity;

type Result<T = Value> = std::result::Result<T, ExecutionError>;

/// The name under which errors are raised that the scheduler raises too.
pub const CERTAIN: &str = "selector";

#[derive(Debug, PartialEq, Eq)]
struct Amount(Quantity);

impl Opaque for Amount {
    fn runtime_type_name(&self) -> &str {
        "kubernetes.Quantity"
    }
}

#[derive(Debug, PartialEq, Eq)]
struct Semver(semver::Version);

impl Opaque for Semver {
    fn runtime_type_name(&self) -> &str {
        "kubernetes.Semver"
    }
}

fn certain(message: impl ToString) -> ExecutionError {
    ExecutionError::function_error(CERTAIN, message)
}

fn no_overload() -> ExecutionError {
    certain("no such overload")
}

pub fn quantity(amount: Quantity) -> Value {
    Value::Opaque(Arc::new(Amount(amount)))
}

pub fn version(text: &str) -> Result {
    let mut version = semver::Version::parse(text).map_err(certain)?;
    // Build metadata has no part in comparisons.
    version.build = semver::BuildMetadata::EMPTY;
    Ok(Value::Opaque(Arc::new(Semver(version))))
}

fn get<T: Opaque>(value: &Value) -> Result<&T> {
    if let Value::Opaque(opaque) = value {
        opaque.downcast_ref().ok_or_else(no_overload)
    } else {
        Err(no_overload())
    }
}

fn semver(Arguments(arguments): Arguments) -> Result {
    match &arguments[..] {
        [Value::String(text)] | [Value::String(text), Value::Bool(false)] => version(text),
        [Value::String(text), Value::Bool(true)] => {
            let trim = |part: &str| match part.trim_start_matches('0') {
                rest if rest.starts_with(|c: char| c.is_ascii_digit()) || part.len() < 2 => {
                    if part.len() < 2 { part } else { rest }.to_owned()
                }
                rest => format!("0{rest}"),
            };
            let mut parts: Vec<String> = text
                .strip_prefix('v')
                .unwrap_or(text)
                .splitn(3, '.')
                .map(trim)
                .collect();
            parts.resize(3, "0".into());
            version(&parts.join("."))
        }
        _ => Err(no_overload()),
    }
}

fn compare(left: &Value, right: &Value) -> Result<Ordering> {
    match get::<Amount>(left) {
        Ok(amount) => Ok(amount.0.cmp(&get::<Amount>(right)?.0)),
        Err(_) => Ok(get::<Semver>(left)?.0.cmp(&get::<Semver>(right)?.0)),
    }
}

fn operand(value: &Value) -> Result<Quantity> {
    if let Value::Int(whole) = value {
        Ok(Quantity::whole(*whole))
    } else {
        Ok(get::<Amount>(value)?.0)
    }
}

/// `==`. Comparing a quantity or a version with anything else is an error, not false.
fn equal(left: Value, right: Value) -> Result {
    let special = get::<Amount>(&left).is_ok() || get::<Semver>(&left).is_ok();
    Ok(Value::Bool(if special && right != Value::Null {
        compare(&left, &right)?.is_eq()
    } else {
        left == right
    }))
}

fn extreme(list: &[Value], wanted: Ordering) -> Result {
    let (first, rest) = list
        .split_first()
        .ok_or_else(|| certain("min or max of an empty list"))?;
    let pick = |best: &Value, item| {
        Ok(
            if Value::partial_cmp(item, best).ok_or_else(no_overload)? == wanted {
                item
            } else {
                best
            }
            .clone(),
        )
    };
    rest.iter()
        .try_fold(first.clone(), |best, item| pick(&best, item))
}

fn regex(pattern: &str) -> Result<regex::Regex> {
    regex::RegexBuilder::new(pattern)
        .size_limit(1 << 18)
        .build()
        .map_err(|error| ExecutionError::function_error("regex", error))
}

type List = Arc<Vec<Value>>;
type Text = Arc<String>;

pub fn register(context: &mut Context) -> std::result::Result<(), DeclarationError> {
    let part = |pick: fn(&semver::Version) -> u64| {
        move |This(this): This<Value>| -> Result {
            Ok(Value::Int(pick(&get::<Semver>(&this)?.0) as i64))
        }
    };
    let order = |answer: fn(Ordering) -> Value| {
        move |This(this): This<Value>, other: Value| -> Result {
            compare(&this, &other).map(answer)
        }
    };
    let sum = |join: fn(Quantity, Quantity) -> Quantity| {
        move |This(this): This<Value>, other: Value| -> Result {
            Ok(quantity(join(get::<Amount>(&this)?.0, operand(&other)?)))
        }
    };
    let on_amount = |answer: fn(Quantity) -> Result| {
        move |This(this): This<Value>| -> Result { answer(get::<Amount>(&this)?.0) }
    };
    let within = |all: &List, some: &List| some.iter().all(|item| all.contains(item));

    context.add_function("@equal", equal)?;
    context.add_function("quantity", |text: Text| -> Result {
        text.parse().map(quantity).map_err(certain)
    })?;
    context.add_function("isQuantity", |text: Text| text.parse::<Quantity>().is_ok())?;
    context.add_function(
        "sign",
        on_amount(|amount| Ok(Value::Int(amount.cmp(&Quantity::ZERO) as i64))),
    )?;
    context.add_function(
        "isInteger",
        on_amount(|amount| Ok(Value::Bool(amount.as_integer().is_some()))),
    )?;
    context.add_function(
        "asInteger",
        on_amount(|amount| {
            amount
                .as_integer()
                .map(Value::Int)
                .ok_or_else(|| certain("cannot convert value to integer"))
        }),
    )?;
    context.add_function(
        "asApproximateFloat",
        on_amount(|amount| Ok(Value::Float(amount.as_f64()))),
    )?;
    context.add_function("add", sum(Quantity::plus))?;
    context.add_function("sub", sum(Quantity::minus))?;
    context.add_function("semver", semver)?;
    context.add_function("isSemver", |arguments: Arguments| semver(arguments).is_ok())?;
    context.add_function("major", part(|version| version.major))?;
    context.add_function("minor", part(|version| version.minor))?;
    context.add_function("patch", part(|version| version.patch))?;
    context.add_function("compareTo", order(|order| Value::Int(order as i64)))?;
    context.add_function("isGreaterThan", order(|order| Value::Bool(order.is_gt())))?;
    context.add_function("isLessThan", order(|order| Value::Bool(order.is_lt())))?;
    context.add_function("min", |This(list): This<List>| {
        extreme(&list, Ordering::Less)
    })?;
    context.add_function("max", |This(list): This<List>| {
        extreme(&list, Ordering::Greater)
    })?;
    context.add_function("sum", |This(list): This<List>| {
        list.iter()
            .cloned()
            .map(Ok)
            .reduce(|a: Result, b| a? + b?)
            .unwrap_or(Ok(Value::Int(0)))
    })?;
    context.add_function("isSorted", |This(list): This<List>| list.is_sorted())?;
    context.add_function("sets.contains", move |all: List, some: List| {
        within(&all, &some)
    })?;
    context.add_function("sets.equivalent", move |a: List, b: List| {
        within(&a, &b) && within(&b, &a)
    })?;
    context.add_function("sets.intersects", |a: List, b: List| {
        a.iter().any(|item| b.contains(item))
    })?;
    context.add_function(
        "@matches",
        |This(text): This<Text>, pattern: Text| -> Result {
            Ok(regex(&pattern)?.is_match(&text).into())
        },
    )?;
    context.add_function("find", |This(text): This<Text>, pattern: Text| -> Result {
        Ok(regex(&pattern)?
            .find(&text)
            .map_or("", |found| found.as_str())
            .into())
    })
}

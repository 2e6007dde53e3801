//! This file implements Kubernetes' additions to CEL: quantities, semantic versions, and some
//! list, set and regex functions.
//!
//! The `kube-cel` crate has these too, but only for an older `cel` that cannot have `cel.bind`.

use std::{cmp::Ordering, sync::Arc};

use cel::{
    Context, DeclarationError, ExecutionError, Value,
    extractors::{Arguments, This},
    objects::{Opaque, OptionalValue},
};
use tranche_api::quantity::Quantity;

use super::{
    cost,
    value::{CelResult, List, downcast, no_such_overload, read_text, scheduler_error},
};

type Text = Arc<String>;

/// The function that replaces the operator `==`.
pub const EQUAL: &str = "@equal";
/// The function that replaces `matches`, so that the size of the regex is limited.
pub const MATCHES: &str = "@matches";
/// The function that the arguments of `string.format` pass through.
pub const GIVE_UP: &str = "@give_up";
pub const FORMAT_ARGUMENTS: &str = "@formatArguments";

const REGEX_SIZE_LIMIT: usize = 1 << 18;

pub fn register(context: &mut Context) -> Result<(), DeclarationError> {
    register_comparisons(context)?;
    register_quantities(context)?;
    register_versions(context)?;
    register_lists(context)?;
    register_regexes(context)?;
    register_gaps(context)
}

/// Makes the result unknown where the `cel` crate would have another one than the scheduler.
fn register_gaps(context: &mut Context) -> Result<(), DeclarationError> {
    // The crate has these only together with a database of time zones, and devices have no times.
    // Nor do they have URLs or addresses, whose libraries start with the other functions.
    for name in [
        GIVE_UP,
        "duration",
        "timestamp",
        "url",
        "isURL",
        "ip",
        "isIP",
        "cidr",
        "isCIDR",
    ] {
        context.add_function(name, || -> CelResult { Err(cost::give_up()) })?;
    }
    // The crate has a later version of `string.format`, which prints the other types differently.
    context.add_function(FORMAT_ARGUMENTS, |arguments: List| -> CelResult {
        let prints_the_same = |value: &Value| {
            matches!(
                value,
                Value::String(_) | Value::Int(_) | Value::UInt(_) | Value::Bool(_)
            )
        };
        if !arguments.iter().all(prints_the_same) {
            return Err(cost::give_up());
        }
        Ok(Value::List(arguments))
    })
}

#[derive(Debug, PartialEq, Eq)]
struct CelQuantity(Quantity);

impl Opaque for CelQuantity {
    fn runtime_type_name(&self) -> &str {
        "kubernetes.Quantity"
    }
}

pub fn quantity_value(amount: Quantity) -> Value {
    Value::Opaque(Arc::new(CelQuantity(amount)))
}

fn as_quantity(value: &Value) -> CelResult<Quantity> {
    Ok(downcast::<CelQuantity>(value)?.0)
}

fn as_quantity_or_int(value: &Value) -> CelResult<Quantity> {
    match value {
        Value::Int(number) => Ok(Quantity::whole(*number)),
        _ => as_quantity(value),
    }
}

fn register_quantities(context: &mut Context) -> Result<(), DeclarationError> {
    context.add_function("quantity", |text: Text| -> CelResult {
        text.parse().map(quantity_value).map_err(scheduler_error)
    })?;
    context.add_function("isQuantity", |text: Text| text.parse::<Quantity>().is_ok())?;
    context.add_function("sign", |This(this): This<Value>| -> CelResult {
        let ordering = as_quantity(&this)?.cmp(&Quantity::ZERO);
        Ok(Value::Int(ordering as i64))
    })?;
    context.add_function("isInteger", |This(this): This<Value>| -> CelResult {
        Ok(Value::Bool(as_quantity(&this)?.as_integer().is_some()))
    })?;
    context.add_function("asInteger", |This(this): This<Value>| -> CelResult {
        match as_quantity(&this)?.as_integer() {
            Some(number) => Ok(Value::Int(number)),
            None => Err(scheduler_error("cannot convert value to integer")),
        }
    })?;
    context.add_function(
        "asApproximateFloat",
        |This(this): This<Value>| -> CelResult { Ok(Value::Float(as_quantity(&this)?.as_f64())) },
    )?;
    context.add_function(
        "add",
        |This(this): This<Value>, other: Value| -> CelResult {
            let sum = as_quantity(&this)?.plus(as_quantity_or_int(&other)?);
            Ok(quantity_value(sum))
        },
    )?;
    context.add_function(
        "sub",
        |This(this): This<Value>, other: Value| -> CelResult {
            let difference = as_quantity(&this)?.minus(as_quantity_or_int(&other)?);
            Ok(quantity_value(difference))
        },
    )
}

#[derive(Debug, PartialEq, Eq)]
struct CelVersion(semver::Version);

impl Opaque for CelVersion {
    fn runtime_type_name(&self) -> &str {
        "kubernetes.Semver"
    }
}

pub fn version_value(text: &str) -> CelResult {
    let mut version = semver::Version::parse(text).map_err(scheduler_error)?;
    // Build metadata has no part in comparisons.
    version.build = semver::BuildMetadata::EMPTY;
    Ok(Value::Opaque(Arc::new(CelVersion(version))))
}

fn as_version(value: &Value) -> CelResult<&semver::Version> {
    Ok(&downcast::<CelVersion>(value)?.0)
}

/// `semver(text)` and `semver(text, normalize)`.
fn parse_semver(Arguments(arguments): Arguments) -> CelResult {
    match &arguments[..] {
        [Value::String(text)] | [Value::String(text), Value::Bool(false)] => version_value(text),
        [Value::String(text), Value::Bool(true)] => version_value(&normalize_version(text)),
        _ => Err(no_such_overload()),
    }
}

/// Turns `v1.02` into `1.2.0`.
fn normalize_version(text: &str) -> String {
    let text = text.strip_prefix('v').unwrap_or(text);
    let mut parts: Vec<String> = text.splitn(3, '.').map(strip_leading_zeros).collect();
    parts.resize(3, "0".into());
    parts.join(".")
}

fn strip_leading_zeros(part: &str) -> String {
    if part.len() < 2 {
        return part.into();
    }
    let rest = part.trim_start_matches('0');
    if rest.starts_with(|first: char| first.is_ascii_digit()) {
        rest.into()
    } else {
        format!("0{rest}")
    }
}

fn register_versions(context: &mut Context) -> Result<(), DeclarationError> {
    context.add_function("semver", parse_semver)?;
    context.add_function("isSemver", |arguments: Arguments| {
        parse_semver(arguments).is_ok()
    })?;
    context.add_function("major", |This(this): This<Value>| -> CelResult {
        Ok(Value::Int(as_version(&this)?.major as i64))
    })?;
    context.add_function("minor", |This(this): This<Value>| -> CelResult {
        Ok(Value::Int(as_version(&this)?.minor as i64))
    })?;
    context.add_function("patch", |This(this): This<Value>| -> CelResult {
        Ok(Value::Int(as_version(&this)?.patch as i64))
    })
}

/// Compares two quantities or two versions.
fn compare(left: &Value, right: &Value) -> CelResult<Ordering> {
    match as_quantity(left) {
        Ok(left) => Ok(left.cmp(&as_quantity(right)?)),
        Err(_) => Ok(as_version(left)?.cmp(as_version(right)?)),
    }
}

fn kubernetes_type(value: &Value) -> Option<&str> {
    match value {
        Value::Opaque(opaque) if downcast::<OptionalValue>(value).is_err() => {
            Some(opaque.runtime_type_name())
        }
        _ => None,
    }
}

/// Comparing one of Kubernetes' own types with another type is an error, not false.
fn equal(left: Value, right: Value) -> CelResult {
    let type_name = kubernetes_type(&left);
    if type_name.is_some() && right != Value::Null && kubernetes_type(&right) != type_name {
        return Err(no_such_overload());
    }
    Ok(Value::Bool(left == right))
}

fn register_comparisons(context: &mut Context) -> Result<(), DeclarationError> {
    context.add_function(EQUAL, equal)?;
    context.add_function(
        "compareTo",
        |This(this): This<Value>, other: Value| -> CelResult {
            Ok(Value::Int(compare(&this, &other)? as i64))
        },
    )?;
    context.add_function(
        "isGreaterThan",
        |This(this): This<Value>, other: Value| -> CelResult {
            Ok(Value::Bool(compare(&this, &other)?.is_gt()))
        },
    )?;
    context.add_function(
        "isLessThan",
        |This(this): This<Value>, other: Value| -> CelResult {
            Ok(Value::Bool(compare(&this, &other)?.is_lt()))
        },
    )
}

/// The smallest item for `Ordering::Less`, and the largest for `Ordering::Greater`.
fn extreme(list: &[Value], wanted: Ordering) -> CelResult {
    let Some((mut best, rest)) = list.split_first() else {
        return Err(scheduler_error("min or max of an empty list"));
    };
    for item in rest {
        let ordering = Value::partial_cmp(item, best).ok_or_else(no_such_overload)?;
        if ordering == wanted {
            best = item;
        }
    }
    Ok(best.clone())
}

fn sum(This(list): This<List>) -> CelResult {
    let mut items = list.iter().cloned();
    let first = items.next().unwrap_or(Value::Int(0));
    items.try_fold(first, |total, item| total + item)
}

fn contains_all(list: &[Value], items: &[Value]) -> bool {
    items.iter().all(|item| list.contains(item))
}

fn register_lists(context: &mut Context) -> Result<(), DeclarationError> {
    context.add_function("min", |This(list): This<List>| {
        extreme(&list, Ordering::Less)
    })?;
    context.add_function("max", |This(list): This<List>| {
        extreme(&list, Ordering::Greater)
    })?;
    context.add_function("sum", sum)?;
    context.add_function("isSorted", |This(list): This<List>| list.is_sorted())?;
    context.add_function("sets.contains", |list: List, items: List| {
        contains_all(&list, &items)
    })?;
    context.add_function("sets.equivalent", |left: List, right: List| {
        contains_all(&left, &right) && contains_all(&right, &left)
    })?;
    context.add_function("sets.intersects", |left: List, right: List| {
        left.iter().any(|item| right.contains(item))
    })
}

fn compile_regex(pattern: &str) -> CelResult<regex::Regex> {
    regex::RegexBuilder::new(pattern)
        .size_limit(REGEX_SIZE_LIMIT)
        .build()
        .map_err(|error| ExecutionError::function_error("regex", error))
}

/// `text.findAll(pattern)` and `text.findAll(pattern, limit)`. A negative limit means none.
fn find_all(This(text): This<Value>, Arguments(arguments): Arguments) -> CelResult {
    let (pattern, limit) = match &arguments[..] {
        [pattern] => (pattern, usize::MAX),
        [pattern, Value::Int(limit)] => (pattern, usize::try_from(*limit).unwrap_or(usize::MAX)),
        _ => return Err(no_such_overload()),
    };
    let regex = compile_regex(read_text(pattern)?)?;
    let found = regex.find_iter(read_text(&text)?).take(limit);
    Ok(found.map(|found| found.as_str()).collect::<Vec<_>>().into())
}

fn register_regexes(context: &mut Context) -> Result<(), DeclarationError> {
    context.add_function("findAll", find_all)?;
    context.add_function(
        MATCHES,
        |This(text): This<Text>, pattern: Text| -> CelResult {
            Ok(compile_regex(&pattern)?.is_match(&text).into())
        },
    )?;
    context.add_function(
        "find",
        |This(text): This<Text>, pattern: Text| -> CelResult {
            let found = compile_regex(&pattern)?.find(&text);
            Ok(found.map_or("", |found| found.as_str()).into())
        },
    )
}

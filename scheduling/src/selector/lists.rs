//! This file implements the CEL functions that pick items from a list.

use cel::{
    Context, DeclarationError, Env, Value,
    common::types::{DYN_TYPE, LIST_TYPE},
    extractors::This,
    objects::OptionalValue,
};

use super::{
    cost,
    value::{CelResult, List, downcast, no_such_overload, optional, run_overload},
};

/// For the arguments of `list.indexOf(item)`, the indexes at which the list has the item.
fn indexes(arguments: &[Value]) -> CelResult<Vec<i64>> {
    let [list @ Value::List(items), wanted] = arguments else {
        return Err(no_such_overload());
    };
    cost::charge(list, 0)?;
    let found = (0..).zip(items.iter()).filter(|(_, item)| *item == wanted);
    Ok(found.map(|(index, _)| index).collect())
}

fn index_of(arguments: &[Value]) -> CelResult {
    Ok(Value::Int(*indexes(arguments)?.first().unwrap_or(&-1)))
}

fn last_index_of(arguments: &[Value]) -> CelResult {
    Ok(Value::Int(*indexes(arguments)?.last().unwrap_or(&-1)))
}

/// The values of those optionals that have one.
fn present_values(This(optionals): This<List>) -> CelResult {
    let mut values = Vec::new();
    for item in optionals.iter() {
        values.extend(downcast::<OptionalValue>(item)?.value().cloned());
    }
    Ok(values.into())
}

pub fn declare_overloads(env: &mut Env) -> Result<(), DeclarationError> {
    env.add_member_overload(
        "indexOf",
        "list.indexOf(item)",
        LIST_TYPE,
        vec![DYN_TYPE],
        |arguments| run_overload(arguments, index_of),
    )?;
    env.add_member_overload(
        "lastIndexOf",
        "list.lastIndexOf(item)",
        LIST_TYPE,
        vec![DYN_TYPE],
        |arguments| run_overload(arguments, last_index_of),
    )
}

pub fn register(context: &mut Context) -> Result<(), DeclarationError> {
    context.add_function("first", |This(list): This<List>| {
        optional(list.first().cloned())
    })?;
    context.add_function("last", |This(list): This<List>| {
        optional(list.last().cloned())
    })?;
    context.add_function("unwrapOpt", present_values)?;
    context.add_function("optional.unwrap", present_values)
}

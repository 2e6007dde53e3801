//! NVML's field values, through which a GPU reports the state of its memory and how to recover it.

use nvml_wrapper_sys::bindings::{self as sys, field_id};

use super::handles::{Handle, query};
use crate::{
    ffi::exports,
    wire::{
        Code, Condition,
        nvml_error::{INVALID_ARGUMENT, NOT_SUPPORTED},
    },
};

fn field_value(condition: Condition, id: u32) -> Option<u32> {
    match id {
        field_id::NVML_FI_DEV_REMAPPED_PENDING => Some(condition.remap_pending.into()),
        field_id::NVML_FI_DEV_REMAPPED_FAILURE => Some(condition.remap_failed.into()),
        field_id::NVML_FI_DEV_GET_GPU_RECOVERY_ACTION => Some(condition.recovery_action),
        _ => None,
    }
}

exports!(
    // Each field has a status of its own.
    fn nvmlDeviceGetFieldValues(
        handle: Handle,
        count: i32,
        fields: *mut sys::nvmlFieldValue_t,
    ) -> Result<(), Code> {
        let condition = query(handle, "field-values")?.condition;
        for position in 0..usize::try_from(count).map_err(|_| INVALID_ARGUMENT)? {
            // SAFETY: the caller passes an array of `count` fields.
            let field = unsafe { fields.wrapping_add(position).as_mut() };
            let field = field.ok_or(INVALID_ARGUMENT)?;
            let value = field_value(condition, field.fieldId);
            field.nvmlReturn = if value.is_some() { 0 } else { NOT_SUPPORTED };
            field.valueType = sys::nvmlValueType_enum_NVML_VALUE_TYPE_UNSIGNED_INT;
            field.value.uiVal = value.unwrap_or(0);
        }
        Ok(())
    }
);

/** The kinds of field from which the workspaces build their schemas of saved state. */

import * as z from "zod/mini";

export const index = z.int().check(z.minimum(0));
export const amount = z.number().check(z.minimum(0));
export const id = z.string().check(z.regex(/^[\w-]{1,40}$/));

/** A field that starts as `initial`. Work that was saved before the field existed opens with that value too. */
export const field = <T extends z.ZodMiniType>(schema: T, initial: z.input<T> & {}) => z.prefault(schema, initial);
export const maybe = <T extends z.ZodMiniType>(schema: T) => z._default(z.nullable(schema), null);
export const list = <T extends z.ZodMiniType>(item: T) => z._default(z.array(item), []);

/** An object whose fields all have initial values. */
export const group = <T extends z.core.$ZodLooseShape>(shape: T) => z.prefault(z.object(shape), {} as never);

/** One of the server's messages. The page checks the fields in `shape`, which it relies on; the server checks the rest. */
export const message = <T>(shape: z.core.$ZodLooseShape) => z.looseObject(shape) as unknown as z.ZodMiniType<T, T>;

/** Opening the camera, and saying why it wouldn't open. */

import { messageOf, Refusal } from "../api/source";

const MISSING = "No camera was found. Connect one and try again.";
const BUSY = "The camera is busy or didn't answer. Close any other program that uses it and try again.";
const DENIED =
  "The camera was denied. Allow it in this site's settings, beside the address, and in the system's; then try again.";

const PROBLEMS: Record<string, string> = {
  NotAllowedError: DENIED,
  SecurityError: DENIED,
  NotFoundError: MISSING,
  OverconstrainedError: MISSING,
  NotReadableError: BUSY,
  AbortError: BUSY,
};

export async function openCamera(): Promise<MediaStream> {
  if (!isSecureContext)
    throw new Refusal(
      "Browsers lend the camera only to https and localhost. Forward the server's port (ssh -L) and open it as localhost.",
    );
  try {
    return await navigator.mediaDevices.getUserMedia({
      audio: false,
      video: { facingMode: "user", width: 640, height: 480, frameRate: 30 },
    });
  } catch (error) {
    throw new Refusal(
      (error instanceof Error && PROBLEMS[error.name]) || `The camera didn't start: ${messageOf(error)}`,
    );
  }
}

export const closeCamera = (stream: MediaStream): void => stream.getTracks().forEach((track) => track.stop());
